"""Checkpoints, in one format for every strategy and device count."""
