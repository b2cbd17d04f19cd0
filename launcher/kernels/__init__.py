"""Kernels that work on plain tensors: attention, recurrent scans and fused operations.

A fused operation, such as the rotary embedding, does the work of several PyTorch operators in one kernel. Every fused
operation also has an unfused version in plain PyTorch. `planning/` chooses a kernel for each operation, and
`model/fusing/` puts the chosen kernels into the model. The constants below are the names that a job's plan uses for the
operations and the kernels."""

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
