"""The forward pass of a stock model over a packed micro-batch."""
