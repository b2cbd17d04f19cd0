name: fsdp
context_parallel: auto
expert_parallel: auto
offload: auto
shard: auto
keep_gathered: auto
