"""The data pipeline: reading users' files, tokenizing the examples, and packing them into each step's sequences."""
