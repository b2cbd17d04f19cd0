"""Training runs on real ranks. Starting ranks is slow, so all selected cases of one rank count share a launch."""

import itertools
import json
import os
import re
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.support import command, durations
from tests.support.outcomes import Inputs

ROOT = Path(__file__).parent.parent.parent
WHOLE_MATRIX = bool(os.environ.get("WHOLE_MATRIX"))


def cases(*listed):
    """Run a test on the outcome of each case, in the default tier."""
    return pytest.mark.parametrize("case", listed, ids=str)


def slow_cases(*listed):
    """Like `cases`, but only those with `core=True` are in the default tier."""
    marked = [pytest.param(case, marks=() if case.core else pytest.mark.slow) for case in listed]
    return pytest.mark.parametrize("case", marked, ids=str)


def sampled_cases(*listed, pairwise=()):
    """Like `slow_cases`, on a few of the cases unless WHOLE_MATRIX is set.

    Those few have every value of every setting, and every pair of values of the settings named in `pairwise`.
    """
    return slow_cases(*(listed if WHOLE_MATRIX else covering(listed, pairwise)))


def covering(listed, pairwise=()):
    """Keep the core cases, then add whichever case covers the most that is uncovered, until nothing is.

    Ties go to the case with fewer ranks, and then to the one whose values have been used least.
    """

    def covered_by(case):
        settings = vars(case) | dict(word.partition("=")[::2] for word in case.overrides.split())
        values = {(key, value) for key, value in settings.items() if key not in ("overrides", "core")}
        return values | set(itertools.combinations([(key, settings.get(key)) for key in pairwise], 2))

    covers = {case: covered_by(case) for case in listed}
    chosen = [case for case in listed if case.core]
    uses = Counter(value for case in chosen for value in covers[case])

    def merit(case):
        return len(covers[case] - uses.keys()), -case.ranks, -sum(uses[value] for value in covers[case])

    while covers[best := max(listed, key=merit)] - uses.keys():
        chosen.append(best)
        uses.update(covers[best])
    return chosen


def in_whole_matrix(*values):
    """Values of a parameter that repeat what the others show, and so run only with WHOLE_MATRIX."""
    return values if WHOLE_MATRIX else ()


def _cause(stderr):
    """A crashed launch's own error, without torchrun's account of it."""
    return re.split(r"\n[EW]\d{4} ", stderr[stderr.rfind("Failed: ") :] if "Failed: " in stderr else stderr[-9000:])[0]


class Launches:
    def __init__(self, folder):
        self._folder = folder
        self._numbers = {}
        self._outcomes = {}
        self._inputs = Inputs(folder)

    def outcome(self, case, beside=()):
        """If the case has not run yet, launch it together with the cases `beside` it that can share its processes."""
        group = list(dict.fromkeys([*beside, case]))
        for one in group:
            self._numbers.setdefault(one, len(self._numbers))
        # A crash ends a launch; the cases after it then get another.
        while case not in self._outcomes:
            waiting = [one for one in group if one.launch == case.launch and one not in self._outcomes]
            began, cpu_before = time.monotonic(), durations.cpu_seconds()
            self._launch(waiting)
            durations.launched.update(seconds=time.monotonic() - began, cpu=durations.cpu_seconds() - cpu_before)
        return self._outcomes[case]

    def _launch(self, group):
        prepared = [self._inputs.prepare(case, self._folder / f"case{self._numbers[case]}") for case in group]
        listed = [
            {"recipe": case.recipe, "overrides": overrides, "probe": case.probe, "folder": str(outcome.run.parent)}
            for case, (outcome, overrides) in zip(group, prepared, strict=True)
        ]
        listing = self._folder / "cases.json"
        listing.write_text(json.dumps(listed))
        ranks, device, uses_triton = group[0].launch
        environment = {"TRITON_INTERPRET": "1"} if uses_triton and device == "cpu" else {}
        if device == "cuda":
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(ranks))))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:ranks])
        words = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "-m", "tests.support.worker"]
        finished = command.run(
            *words, listing, device, program=command.TORCHRUN, env=environment, cwd=ROOT, timeout=3600
        )
        for outcome, _ in prepared:
            self._outcomes[outcome.case] = outcome
            reports = [outcome.run.parent / f"rank{rank}.pt" for rank in range(outcome.case.ranks)]
            if not all(report.exists() for report in reports):
                outcome.errors = [_cause(finished.stderr)]
                break
            reports = list(map(torch.load, reports))
            durations.record("case", str(outcome.case), reports[0]["seconds"], sum(one["cpu"] for one in reports))
            for report in reports:
                outcome.errors.append(report["error"])
                outcome.probed.append(report["probed"])
