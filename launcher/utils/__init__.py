"""Plumbing that knows nothing of models: files, signals, the terminal and units."""
