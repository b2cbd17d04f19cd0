# Qwen3-VL 8B on images of up to a megapixel, with LoRA on the vision tower too. Planned for 2 × RTX 4090. Add data.path.
model:
  name: Qwen/Qwen3-VL-8B-Instruct
method:
  vision: all
data:
  max_length: 8k
  image_tokens: 1024
train:
  batch_size: 16
