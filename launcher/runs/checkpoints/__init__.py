"""Saving and loading checkpoints. The format is the same for every parallelism strategy and number of devices."""
