"""Turning a user's request into a job that ranks can run: finding the run folder, model and data, and planning."""
