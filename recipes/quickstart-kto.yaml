# Teaches a small chat model to answer briefly, from thumbs up and down. The sample's 48 rows are model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  name: kto
data:
  path: samples/feedback.csv
  max_length: 256
  packing: false
  eval_fraction: 0.17
train:
  batch_size: 8
  epochs: 2
optimizer:
  lr: 4e-4
