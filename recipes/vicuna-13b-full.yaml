# Every weight of LLaMA 13B, with 128 sequences per step on any number of cards. Planned for 4 × A100 80 GB. Add data.path.
defaults:
  - method: full
model:
  name: huggyllama/llama-13b
data:
  max_length: 2048
train:
  batch_size: 128
  epochs: 3
