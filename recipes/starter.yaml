# Settings for a first fine-tune on your own data, of any size. Add model.name and data.path.
data:
  eval_fraction: 0.1
train:
  epochs: 3
  evals_per_epoch: 2
  patience: 2
output:
  prompts: 3
