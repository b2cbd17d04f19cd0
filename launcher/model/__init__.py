"""Building a stock transformers model for training: probing, adapters, weight formats and memory optimizations.

Start at `spec.py`, which describes a job's model, and `builder.py`, which makes modules from that description.
"""
