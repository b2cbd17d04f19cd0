"""Ending a job that has stopped making progress, and naming the rank that the others wait for.

A rank records a *beat* on its `Activity` for each small piece of work, such as a layer run or a tensor loaded. About
once a second, a thread on each rank increments a shared counter in the job's store if that rank has new beats. The job
has stalled when the counter stands still for the whole timeout, so one slow rank that still works is no stall.

Each thread then publishes its rank's stack, and the first to notice names the culprit: a rank that does not answer at
all, or else one that is not waiting for other ranks, with ties going to the fewest beats. Every rank then exits.
"""

import json
import os
import sys
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from types import FrameType, TracebackType
from typing import Any, Self

import torch.distributed as dist

from launcher.errors import Refusal, RunFailed, ShardfitError
from launcher.hardware.meters import Activity
from launcher.launch.frozen import dumping_on_signal, end_frozen
from launcher.launch.local import REPORTED
from launcher.launch.membership import Membership

# How long the ranks get to publish their stacks after a stall.
_ANSWER_SECONDS = 3
# Once any rank has reported an error, how long the others get to exit before their watchdogs end them.
_LINGERING_SECONDS = 10
_STACK_DEPTH = 12
_WAITING_PACKAGES = ("torch.distributed", "torch.cuda", __package__)


def is_waiting(frame: FrameType) -> bool:
    """Return whether a rank with this innermost stack frame is waiting for another rank.

    On a GPU a collective returns at once, and the wait shows where its result is next read. Each of our modules in
    which that happens sets `WAITS_FOR_OTHER_RANKS`.
    """
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(_WAITING_PACKAGES) or frame.f_globals.get("WAITS_FOR_OTHER_RANKS", False)


class Watchdog:
    """A thread on each rank. The job has stalled when no rank at all has made progress for `timeout` seconds."""

    def __init__(self, membership: Membership, activity: Activity, timeout: float) -> None:
        self._membership = membership
        self._activity = activity
        self._timeout = self._usual_timeout = timeout
        self._check_advice: str | None = None
        self._store = membership.connect()
        self._parent = os.getppid()
        self._watched = threading.get_ident()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="shardfit-watchdog", daemon=True)

    def __enter__(self) -> Self:
        # A frozen rank cannot run the watchdog thread, so publish how another rank can get its stack by a signal.
        self._exits = ExitStack()
        contact = self._exits.enter_context(dumping_on_signal())
        self._store.set(f"contact/{self._membership.rank}", json.dumps(contact))
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._done.set()
        self._thread.join()
        self._exits.close()

    def begin_checks(self, seconds: float, advice: str) -> None:
        """Until `end_checks`, time out after `seconds`, and report a hang as a fault of the devices, with `advice`."""
        self._timeout = seconds
        self._check_advice = advice

    def end_checks(self) -> None:
        self._activity.beat()
        self._timeout = self._usual_timeout
        self._check_advice = None

    def _watch(self) -> None:
        rank_beats = -1
        job_progress = -1
        last_progress_at = time.monotonic()
        seconds_since_error = 0.0
        pause = min(1.0, self._timeout / 4)
        while not self._done.wait(pause):
            if os.getppid() != self._parent:  # The launcher was killed, and nobody else would end this rank.
                os._exit(1)
            # This is reset below for as long as the store is reachable and holds no error.
            seconds_since_error += pause
            if seconds_since_error > _LINGERING_SECONDS:
                os._exit(1)  # torchrun cannot be relied on for this, since a rank takes SIGTERM as a request to save.
            with suppress(dist.DistError):  # The main thread will meet the same error, and report it.
                beats = self._activity.beats
                has_moved = beats != rank_beats
                rank_beats = beats
                progress = self._store.add("progress", int(has_moved))
                if progress != job_progress:
                    job_progress = progress
                    last_progress_at = time.monotonic()
                if time.monotonic() - last_progress_at > self._timeout or self._store.check(["stalled"]):
                    self._end_job()
                if not self._store.check([REPORTED]):
                    seconds_since_error = 0.0

    def _end_job(self) -> None:
        """Publish this rank's stack, see that the stall is reported once, and exit the process."""
        self._store.set("stalled", "")
        self._store.set(f"state/{self._membership.rank}", json.dumps(self._main_thread_state()))
        if self._membership.is_first_to_fail(self._store):
            self._membership.report(self._diagnose(), self._store)
        else:
            self._await([REPORTED], 5 * _ANSWER_SECONDS)
        os._exit(Refusal.exit_code if self._check_advice else RunFailed.exit_code)

    def _await(self, keys: list[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _main_thread_state(self) -> dict[str, Any]:
        innermost = sys._current_frames()[self._watched]
        frames = traceback.extract_stack(innermost)
        return {
            "doing": self._activity.doing,
            "beats": self._activity.beats,
            "is_waiting": is_waiting(innermost),
            "stack": "".join(traceback.format_list(frames[-_STACK_DEPTH:])),
        }

    def _diagnose(self) -> ShardfitError:
        """Collect the ranks' states, and return an error that names the rank most likely to have caused the stall."""
        keys = [f"state/{rank}" for rank in range(self._membership.size)]
        self._await(keys, _ANSWER_SECONDS)
        states = {rank: json.loads(self._store.get(key)) for rank, key in enumerate(keys) if self._store.check([key])}
        silent = [rank for rank in range(len(keys)) if rank not in states]
        if silent:
            stacks = [self._end_frozen(rank) for rank in silent]
            culprit = silent[0]
            where = "and does not answer"
            stack = stacks[0]
        else:
            culprit = min(states, key=lambda rank: (states[rank]["is_waiting"], states[rank]["beats"]))
            where = f"during {states[culprit]['doing']}"
            stack = states[culprit]["stack"]
        stalled = f"rank {culprit} made no progress for {self._timeout:g} s {where}.\n{stack.rstrip()}"
        if self._check_advice:
            return Refusal("devices", f"{stalled}\n  {self._check_advice}")
        return RunFailed(f"{stalled}\nIf the work there is only slow, raise --stall-timeout.")

    def _end_frozen(self, rank: int) -> str:
        key = f"contact/{rank}"
        stack = end_frozen(json.loads(self._store.get(key))) if self._store.check([key]) else []
        return "\n".join(stack[-_STACK_DEPTH:]) or "  Its stack is out of reach from here."
