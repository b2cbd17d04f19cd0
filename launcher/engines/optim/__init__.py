"""Optimizers that run on a rank's own shards, learning-rate schedules, and gradient clipping."""
