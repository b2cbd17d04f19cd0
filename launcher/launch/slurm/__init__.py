"""Running in a SLURM job, and submitting one."""
