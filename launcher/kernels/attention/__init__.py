"""Exact attention over packed documents, on one rank or under context parallelism.

`interface.py` is what transformers calls. It hands over to `ring.py` or `ulysses.py`. Those two use `blocks.py` to cut
the attention mask into blocks, and compute the blocks with a kernel from `backends/`.
"""
