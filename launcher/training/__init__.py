"""The one training loop, and the optimizer step."""
