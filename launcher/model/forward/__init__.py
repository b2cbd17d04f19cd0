"""The forward pass of a transformers model over a micro-batch of packed documents."""
