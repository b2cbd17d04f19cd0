"""What a model costs in memory and arithmetic, whichever engine holds it."""
