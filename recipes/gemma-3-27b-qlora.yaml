# The language model of Gemma 3 27B in 4 bits, on text. Planned for 2 × RTX 4090. Add data.path.
defaults:
  - method: qlora
model:
  name: google/gemma-3-27b-it
data:
  max_length: 8k
train:
  batch_size: 16
