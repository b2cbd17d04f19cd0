# Every recipe starts from these values. launcher/recipe/schema.py explains each key.
defaults:
  - method: lora
  - strategy: auto
  - _self_

version: 1
# launcher/recipe/objectives.py has each objective's own defaults.
objective:
  name: sft
model:
  name: ???
  revision: null
  attention: auto
  rope_scaling: null
  dropout: null
  adapter: null
  other_base: false
  special_tokens: {}
data:
  path: null
  format: auto
  columns: {}
  drop_rows: {}
  ignore_columns: []
  split: train
  subset: null
  limit: null
  image_dir: null
  fetch_images: false
  image_tokens: auto
  max_length: auto
  start_each_piece: true
  packing: true
  shuffle: true
  chat_template: null
  lossy_template: false
  template_args: {}
  system_prompt: null
  date: '2025-01-01'
  train_on: replies
  eval_path: null
  eval_fraction: 0
  hold_out: by_content
train:
  batch_size: auto
  micro_batch_size: auto
  epochs: 1
  steps: null
  eval_every: auto
  evals_per_epoch: 1
  metrics: []
  max_new_tokens: 256
  best_by: loss
  patience: null
  seed: 0
  precision: auto
  recompute: auto
  keep_attention: auto
  tile: auto
  pair_layers: auto
  liger: auto
  triton: auto
  scan_kernels: auto
  compile: false
  clip: 1.0
  router_loss: 0
optimizer:
  name: adamw
  lr: auto
  betas: auto
  eps: 1e-8
  weight_decay: 0.0
  schedule: cosine
  warmup: 0.03
  min_lr: 0
output:
  dir: auto
  save_every: auto
  keep: 2
  keep_best: auto
  prompts: []
  trackers: []
