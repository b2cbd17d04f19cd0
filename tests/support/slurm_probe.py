"""Run in a real job, this does with the scheduler what `train` does, but with pretend cards and no training.

`seat` prints the cards that would get ranks, or the refusal. `stop` acts as a run that is near its time limit.
"""

import os
import sys

from launcher import Refusal, Stopped
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.launch.slurm import queue
from launcher.launch.slurm.allocation import Allocation
from launcher.launch.slurm.grant import check_every_gpu_works


def seat(allocation):
    """Each task sees the cards that SLURM has bound it to."""
    cards = len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")) * allocation.step.tasks
    if allocation.step.task == 0:
        try:
            check_every_gpu_works(find_hardware(HardwareFlags(gpus=f"{cards}xH100"), False), allocation)
            print(f"{cards} ranks")
        except Refusal as refusal:
            print(refusal.describe())


def stop(allocation):
    if allocation.restarts == 0:
        queue.requeue_if_due(stopped := Stopped(Stopped.TIME_LIMIT, has_advanced=True), allocation)
        print(stopped.outlook, flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](Allocation.here())
