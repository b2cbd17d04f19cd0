"""Generating replies inside a training job, on the weights of the current step."""
