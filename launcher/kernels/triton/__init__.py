"""Triton kernels for operations that neither PyTorch nor Liger provides. Call them through `kernels/operators.py`.

Indices that grow with the number of tokens are 64-bit. No kernel is autotuned or specialized on the number of tokens,
so each is compiled once and every rank runs the same code.
"""
