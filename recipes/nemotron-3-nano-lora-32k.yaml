# Nemotron 3 Nano 30B-A3B, a Mamba-2 hybrid with experts. Planned for 2 × H100. Add data.path.
model:
  name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
method:
  experts: true
data:
  max_length: 32k
train:
  batch_size: 8
