"""Kernels that work on plain tensors: attention, recurrent scans and fused operations.

`model/fusing/` puts the fused operations into a model, and `planning/` chooses their kernels. Each fused operation also
has a plain PyTorch form. The constants below are the names by which a plan lists the fused operations.
"""

OFFSET_NORM = "zero-centred RMS norm"
GATE = "gated activation"
ROTARY = "rotary embedding"
CROSS_ENTROPY = "cross-entropy"
GROUPED_MATMUL = "experts' matmul"
DEQUANTIZATION = "dequantization"
KAHAN_UPDATE = "Kahan update"
FUSED_OPERATIONS = (OFFSET_NORM, GATE, ROTARY, CROSS_ENTROPY, GROUPED_MATMUL, DEQUANTIZATION, KAHAN_UPDATE)

# Where a fused kernel comes from: the Liger package, shardfit's Triton kernels, or PyTorch's `grouped_mm` operator.
LIGER = "liger"
TRITON = "triton"
GROUPED_MM = "grouped_mm"
