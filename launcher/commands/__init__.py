"""The top-level logic of the commands, with one module for each command."""
