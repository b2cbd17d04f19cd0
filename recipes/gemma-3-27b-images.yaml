# Gemma 3 27B in 4 bits, on images, with the vision tower frozen. Planned for 2 × RTX 4090. Add data.path.
defaults:
  - method: qlora
model:
  name: google/gemma-3-27b-it
data:
  max_length: 8k
  image_tokens: 256
train:
  batch_size: 16
