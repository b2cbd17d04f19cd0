# GPT-OSS 20B, its experts staying in MXFP4. Planned for 1 × RTX 4090. Add data.path.
model:
  name: openai/gpt-oss-20b
method:
  experts: true
data:
  max_length: 4096
train:
  batch_size: 16
