name: auto
context_parallel: auto
expert_parallel: auto
offload: auto
