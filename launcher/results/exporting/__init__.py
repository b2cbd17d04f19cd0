"""Writing a result as a Hugging Face folder: weights, merging and the model card."""
