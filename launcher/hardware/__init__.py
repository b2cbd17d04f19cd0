"""Finding, describing and measuring the GPUs and the host."""
