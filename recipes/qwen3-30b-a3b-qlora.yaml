# Qwen3 30B-A3B, a mixture of experts, in 4 bits. Planned for 2 × RTX 4090. Add data.path.
defaults:
  - method: qlora
model:
  name: Qwen/Qwen3-30B-A3B
method:
  experts: true
data:
  max_length: 8k
train:
  batch_size: 16
