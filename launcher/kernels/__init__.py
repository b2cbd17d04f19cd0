"""Fused operations on plain tensors. `model/fusing/` puts them into a model, and `planning/` chooses among them.

Each has a form in plain PyTorch. These are the names by which a plan lists them.
"""

OFFSET_NORM = "zero-centred RMS norm"
GATE = "gated activation"
ROTARY = "rotary embedding"
CROSS_ENTROPY = "cross-entropy"
GROUPED_MATMUL = "experts' matmul"
DEQUANTIZATION = "dequantization"
KAHAN_UPDATE = "Kahan update"
FUSED_OPERATIONS = (OFFSET_NORM, GATE, ROTARY, CROSS_ENTROPY, GROUPED_MATMUL, DEQUANTIZATION, KAHAN_UPDATE)

# Who makes a kernel. `GROUPED_MM` is PyTorch's operator of that name.
LIGER, TRITON, GROUPED_MM = "liger", "triton", "grouped_mm"
