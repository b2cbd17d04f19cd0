"""LoRA and DoRA adapters, as PEFT stores them."""
