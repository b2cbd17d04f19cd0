# An adapter on Llama 3.1 8B for long documents. The planner splits sequences across cards when that helps. Add data.path.
model:
  name: meta-llama/Llama-3.1-8B
data:
  max_length: 8k
train:
  batch_size: 8
