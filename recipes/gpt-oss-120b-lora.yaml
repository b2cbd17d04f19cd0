# GPT-OSS 120B, its experts staying in MXFP4. Planned for 1 × H100. Add data.path.
model:
  name: openai/gpt-oss-120b
method:
  experts: true
data:
  max_length: 4096
train:
  batch_size: 16
