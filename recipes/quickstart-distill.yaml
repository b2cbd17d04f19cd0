# A small chat model learns a larger one's next-token distributions. The sample's 48 conversations are model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  path: samples/chat.jsonl
  max_length: 256
  packing: false
  eval_fraction: 0.17
train:
  batch_size: 8
  epochs: 2
optimizer:
  lr: 1e-3
