"""What each rank runs to train or evaluate a model. `run.py` shows a whole run on one page."""
