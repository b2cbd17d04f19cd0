"""The command line. Each command's module declares the arguments, calls `launcher.api` and prints the result."""
