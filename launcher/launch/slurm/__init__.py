"""Running in a SLURM job, and submitting one.

A job's script can start shardfit in three ways:

- `shardfit train` without srun. If all the job's devices are on this node, shardfit starts its ranks as it does outside
  SLURM. Otherwise it calls srun itself (`srun.py`), and the job continues as in the next case.
- `srun shardfit train`, with one task per node or per GPU. The tasks connect through a key-value store and divide
  the devices among themselves. Each task then starts the ranks for its devices (`task.py`, `seating.py`).
- `srun torchrun ... shardfit train`. Each process is already a rank (`launch/joined.py`).

Any other arrangement would run the job twice or leave GPUs idle, and is refused (`allocation.py`, `grant.py`).
`queue.py` handles the time limit and requeueing. `site.py` and `script.py` serve `shardfit submit`.
"""
