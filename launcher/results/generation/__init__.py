"""Asking a checkpoint and its base for replies, in one process, with transformers' own `generate`."""
