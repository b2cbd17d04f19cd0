"""The command line: one module per command, which declares its arguments, calls `launcher.api` and prints."""
