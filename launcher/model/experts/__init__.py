"""The fused experts of a mixture-of-experts model: finding them, adding LoRA, and running tokens through them.

"Fused" means that one parameter holds a matrix for every expert of a layer. Throughout this package, a "row" is one
token paired with one of its chosen experts, so top-k routing makes k rows of each token. Start reading at `routing.py`.
"""
