# Qwen3-VL 8B on long documents: up to 64K tokens of pages, each of at most 2,048 tokens (about A4 at 150 dpi).
# Planned for 2 × A100 40 GB. Add data.path.
model:
  name: Qwen/Qwen3-VL-8B-Instruct
data:
  max_length: 64k
  image_tokens: 2048
train:
  batch_size: 4
