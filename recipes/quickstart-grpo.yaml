# Teaches a small chat model to answer within four tokens, by rewarding that. The sample's 96 questions are model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  name: grpo
  reward: [contains, exact_match]
  max_new_tokens: 4
  temperature: 0.8
data:
  path: samples/questions.csv
  eval_fraction: 0.25
train:
  batch_size: 4
  steps: 16
  eval_every: 4
optimizer:
  lr: 5e-4
