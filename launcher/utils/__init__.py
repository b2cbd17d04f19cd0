"""Helpers for files, digests, signals, the terminal and units. They import none of shardfit's other subpackages."""
