"""A second device type, "sim", that gives the values which the stand-in CUDA cannot.

The planner takes it for an H100, and its tensors are real ones in host memory. So the code for GPUs runs on it with
real numbers: CUDA's autocast rules, the blocks that go to cuDNN and to flash, and the choice among kernels when one is
wrong. Importing `backend` registers it for good, so that happens only in ranks of their own.
"""
