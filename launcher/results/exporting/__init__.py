"""Writing a trained model as a Hugging Face folder, with its weights, an optionally merged adapter and a model card."""
