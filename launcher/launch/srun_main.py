"""The entry point of each task that `run_through_srun` starts.

The pickled and signed job request arrives on standard input. Task 0 writes the job's result, or its error, to standard
output. All other output is redirected to standard error.
"""

import base64
import os
import sys

from launcher.utils import signals


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with signals.listening():
        from launcher.errors import ShardfitError
        from launcher.launch.slurm.allocation import Allocation
        from launcher.launch.slurm.srun import MARK
        from launcher.launch.start import run_on_nodes
        from launcher.parallel.signing import signed, verified

        allocation = Allocation.here()
        assert allocation and allocation.step
        outcome: object
        try:
            outcome = run_on_nodes(verified(sys.stdin.buffer.read()), allocation)
        except ShardfitError as error:
            outcome = error
        if allocation.step.task == 0:
            answers.write(MARK + base64.b64encode(signed(outcome)) + b"\n")
            answers.flush()
        # Exit while our signal handlers are still installed. Otherwise a signal that arrives during Python's shutdown
        # could kill this task, and srun would report a failure.
        os._exit(0)


if __name__ == "__main__":
    main()
