"""Starting a job's ranks and supervising them. `start.py` is the entry point.

A *rank* is a process that drives one device. A *launcher* is a process that starts the ranks of one machine, or of one
srun task, and supervises them (`local.py`). Under the user's own torchrun there is no launcher, and this process is
already a rank (`joined.py`).

All of a job's processes share one key-value store, torch's TCPStore, which works before a process group exists and
after one has hung. It carries the job and its plan, the ranks' progress counters, events for the user's callbacks, the
first error and the job's result.
"""
