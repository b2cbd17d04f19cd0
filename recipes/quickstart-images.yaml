# Teaches a small image-text model to sort drawn pictures. Add data.path.
# `shardfit recipes sample draw_parcels.py` gives a script that draws the pictures.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  image_tokens: 64 # One tile of 512 × 512 pixels. The model's own setting uses up to 17 tiles.
  max_length: 256
  packing: false
train:
  batch_size: 4
  epochs: 2
optimizer:
  lr: 1e-3
