# Teaches a small chat model to stop once it has answered. The sample's 48 pairs are model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  name: dpo
  loss: ipo # It compares the replies per token, so a long rejected one is not simply pushed down.
data:
  path: samples/pairs.jsonl
  max_length: 256
  packing: false
  eval_fraction: 0.17
train:
  batch_size: 8
  epochs: 2
optimizer:
  lr: 4e-4
