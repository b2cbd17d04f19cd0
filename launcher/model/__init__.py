"""Building a stock transformers model for training, with adapters, quantized weights and memory optimizations.

`probing/` runs small experiments on the model to find which training features, such as packing, it supports.

Start at `spec.py`, which describes a job's model, and `builder.py`, which makes modules from that description.
"""
