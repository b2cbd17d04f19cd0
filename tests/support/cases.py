"""Training runs on real ranks. Starting ranks is slow, so all selected cases of one rank count share a launch."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

from tests.support import command
from tests.support.outcomes import Inputs

ROOT = Path(__file__).parent.parent.parent


def cases(*listed):
    return pytest.mark.parametrize("case", listed, ids=str)


def _cause(stderr):
    """A crashed launch's own error, without torchrun's account of it."""
    return re.split(r"\n[EW]\d{4} ", stderr[stderr.rfind("Failed: ") :] if "Failed: " in stderr else stderr[-9000:])[0]


class Launches:
    def __init__(self, folder, selected):
        self._folder = folder
        self._selected = list(dict.fromkeys(selected))
        self._outcomes = {}
        self._inputs = Inputs(folder)

    def outcome(self, case):
        if case not in self._selected:
            self._selected.append(case)
        # A crash ends a launch; the cases after it then get another.
        while case not in self._outcomes:
            self._launch([one for one in self._selected if one.launch == case.launch and one not in self._outcomes])
        return self._outcomes[case]

    def _launch(self, group):
        prepared = [self._inputs.prepare(case, self._folder / f"case{self._selected.index(case)}") for case in group]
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
            for report in map(torch.load, reports):
                outcome.errors.append(report["error"])
                outcome.probed.append(report["probed"])
