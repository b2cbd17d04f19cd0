# long-context-8k with longer sequences. Add data.path.
defaults:
  - long-context-8k
data:
  max_length: 32k
