"""Generating replies from a trained model and from its base, in one process, with transformers' `generate`."""
