# Qwen3.5 9B, an image-text hybrid, on long text. Planned for 2 × A100 40 GB. Add data.path.
model:
  name: Qwen/Qwen3.5-9B
data:
  max_length: 64k
train:
  batch_size: 4
