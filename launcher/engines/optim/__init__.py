"""Optimizers that run on each rank's parameter shards, learning-rate schedules, and gradient clipping."""
