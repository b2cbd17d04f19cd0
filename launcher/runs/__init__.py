"""The run folder: its record, its lock, its metrics and its checkpoints."""
