# Llama 3.1 70B teaches every weight of Llama 3.1 8B, on long documents. The teacher runs first, and stores 16 KiB for
# each target token. Add data.path.
model:
  name: meta-llama/Llama-3.1-8B
objective:
  name: distill
  teacher: meta-llama/Llama-3.1-70B
method:
  name: full
data:
  max_length: 64k
train:
  batch_size: 8
