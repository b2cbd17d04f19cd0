"""A model's parameter counts, activation memory and FLOPs, which are the same under FSDP, DeepSpeed or DDP."""
