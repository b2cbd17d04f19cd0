# The language model of Qwen3-VL 8B, on text. Planned for 2 × RTX 4090. Add data.path.
model:
  name: Qwen/Qwen3-VL-8B-Instruct
data:
  max_length: 8k
train:
  batch_size: 16
