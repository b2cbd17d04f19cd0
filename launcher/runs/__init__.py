"""The folder that a training run writes to, which holds run.json, a lock, the metrics and the checkpoints."""
