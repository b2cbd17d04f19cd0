# GPT-OSS 120B, its experts staying in MXFP4. Planned for 1 × H100. Add data.path.
model:
  name: openai/gpt-oss-120b
method:
  experts: true
  rank: 4 # Each of its 4,608 experts has factors of its own, and rank 16 would take 16 GiB.
  alpha: 8
data:
  max_length: 4096
train:
  batch_size: 16
