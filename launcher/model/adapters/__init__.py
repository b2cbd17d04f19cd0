"""LoRA and DoRA adapters, stored in PEFT's format."""
