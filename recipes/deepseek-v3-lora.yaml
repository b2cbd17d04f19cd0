# DeepSeek-V3, its frozen weights staying in FP8. Planned for 2 nodes of 8 × H200. Add data.path.
model:
  name: deepseek-ai/DeepSeek-V3
method:
  experts: true
data:
  max_length: 8k
train:
  batch_size: 64
