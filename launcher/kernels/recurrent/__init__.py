"""The scans and short convolutions of hybrid models, over packed documents and under context parallelism.

A scan is a recurrence along the tokens, such as Mamba's or the gated delta rule. `interface.py` intercepts a model's
calls, `recurrence.py` runs them for a micro-batch, and `operations.py` has each operation's plain and fused forms.
"""
