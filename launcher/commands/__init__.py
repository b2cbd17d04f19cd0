"""The main line of each command, to be read from top to bottom."""
