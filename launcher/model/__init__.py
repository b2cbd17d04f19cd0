"""Stock transformers models: probing, building, adapters, weight formats and memory savings."""
