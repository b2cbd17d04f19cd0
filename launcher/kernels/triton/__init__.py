"""Triton kernels for what neither PyTorch nor Liger has. Call them through `kernels/operators.py`.

Offsets that grow with the tokens are 64-bit. No kernel is specialized on a count of tokens, or tuned by timing, so
each is compiled once and every rank runs the same one.
"""
