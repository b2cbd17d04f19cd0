"""Ending a job that has stopped making progress, and naming the rank that the other ranks are waiting for.

A rank records a *beat* on its `Activity` for each small piece of work, such as running a layer or loading a tensor.
About once a second, a thread on each rank increments a shared counter in the job's key-value store if that rank has new
beats. The job has stalled when the counter stays unchanged for the whole timeout. So a rank that is slow but still
working does not count as a stall.

After a stall, each thread puts its rank's stack trace in the store. The first thread to notice the stall decides which
rank to blame. It blames a rank that does not answer at all, if there is one. Otherwise it blames a rank that is not
waiting for other ranks, and breaks ties by the fewest beats. Every rank then exits.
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
    """Return whether a rank is waiting for another rank, judging by `frame`, the innermost frame of its stack.

    On a GPU a collective returns at once, and the rank blocks later, in the code that reads the result. Each shardfit
    module with such code sets `WAITS_FOR_OTHER_RANKS`, so that a frame in that module counts as waiting.
    """
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(_WAITING_PACKAGES) or frame.f_globals.get("WAITS_FOR_OTHER_RANKS", False)


class Watchdog:
    """A thread on each rank that ends the job when no rank has made progress for `timeout` seconds."""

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
        # If this process hangs so badly that its watchdog thread cannot run, it cannot report its own stack trace. So
        # put its process and thread ids in the key-value store. Another rank can then signal it to dump the trace.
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
        """Use a timeout of `seconds` while the ranks test their communication at start-up, until `end_checks`.

        A hang during that time is reported as a problem with the devices, and `advice` is added to the message.
        """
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
            # If the parent process was killed, exit, because nothing else would end this rank.
            if os.getppid() != self._parent:
                os._exit(1)
            # Count the seconds since a rank reported an error or the job's key-value store became unreachable. While
            # neither has happened, the end of each iteration resets the count to 0.
            seconds_since_error += pause
            if seconds_since_error > _LINGERING_SECONDS:
                # The job failed a while ago, and this rank is still running, so force it to exit. torchrun cannot end
                # it with SIGTERM, because a rank treats SIGTERM as a request to save a checkpoint.
                os._exit(1)
            # Ignore a lost connection to the store. The main thread will hit the same error, and report it.
            with suppress(dist.DistError):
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
        """On a stall, put this rank's stack trace in the store, let one rank report the stall, and exit."""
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
