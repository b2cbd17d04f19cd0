# A small chat model, on thumbs up and down that favour brief answers. The sample's 48 rows are model-written.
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
