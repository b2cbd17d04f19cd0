"""The code that each rank runs to train or evaluate a model. Start with `run.py`, which outlines a whole run."""
