"""Helpers that depend on no other folder: files and their digests, signals, the terminal and units."""
