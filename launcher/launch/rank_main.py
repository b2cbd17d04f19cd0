"""The entry point of each rank that `local.launch` starts. Its arguments are TASK_FILE and LAUNCHER_PID."""

import gc
import os
import pickle
import sys
from pathlib import Path

from launcher.utils import signals


def main(task_file: Path) -> None:
    # Pause garbage collection during the imports. They create a million long-lived objects, which the collector would
    # scan again and again.
    gc.disable()
    import transformers

    from launcher.errors import ShardfitError
    from launcher.launch.joined import carry_out
    from launcher.launch.local import OUTCOME, Assignment
    from launcher.launch.membership import Membership
    from launcher.parallel.signing import store_value

    gc.freeze()
    gc.enable()
    # A rank does not print its error. It puts the error in the job's `dist.Store`, and the parent process prints it.
    membership = Membership(deliver=lambda error: None)
    try:
        with membership.reporting_failure():
            task = pickle.loads(task_file.read_bytes())
            if isinstance(task, Assignment):
                outcome = carry_out(task.request, membership, lambda: task.hardware)
            else:
                # The parent process has already shown the warnings that transformers gives for this model.
                transformers.logging.set_verbosity_error()
                outcome = task.perform(membership)
            if membership.rank == 0:
                store_value(membership.store, OUTCOME, outcome)
    except ShardfitError as error:
        os._exit(error.exit_code)  # Skip Python's normal shutdown, which would wait for unfinished collectives.


if __name__ == "__main__":
    signals.die_with_parent()
    # If the parent pid has changed, the parent died before `die_with_parent` took effect, so exit now.
    if os.getppid() != int(sys.argv[2]):
        sys.exit(1)
    with signals.listening():
        main(Path(sys.argv[1]))
        signals.ignore_from_now()
