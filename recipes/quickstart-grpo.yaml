# Teaches a small chat model to give the bare answer, by rewarding it. The sample's 96 questions are model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  name: grpo
  reward: {exact_match: 1, contains: 0.2}
  max_new_tokens: 8
data:
  path: samples/questions.csv
  eval_fraction: 0.25
train:
  batch_size: 4
  steps: 20
  eval_every: 10
optimizer:
  lr: 5e-4
