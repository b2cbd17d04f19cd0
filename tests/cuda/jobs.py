"""A training job on stand-in cards, and what every such job must show."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from launcher.planning.engines.memory import FRAGMENTATION
from tests.cuda.stand_in.logs import Log, mismatched_nccl_calls
from tests.cuda.stand_in.machine import Finished, Machine
from tests.support import feedback, pairs, tiny

STEPS = 4


@dataclass(frozen=True)
class Job:
    card: str
    count: int
    model: str
    overrides: str
    has_compiler: bool = True
    length: int = 4096
    sequences: int = 2
    # The waits before a step's last launch, apart from the stock vision tower's. Each setting that has any says why.
    waits_inside: int = 0
    # How many images each document has. If it has any, `length` is only a limit.
    images: int = 0

    def __str__(self):
        parts = [f"{self.count}x{self.card}", self.model, *self.overrides.split()]
        return "-".join(parts if self.has_compiler else [*parts, "no-compiler"])

    def machine(self, folder):
        return Machine(folder, self.card, self.count, self.has_compiler)

    def arguments(self, model_folder, folder):
        """The first step has the longest documents, and each later one has lengths that none before had."""
        lengths = [self.length - 37 * step for step in range(STEPS) for _ in range(self.sequences)]
        if self.images:
            rows = [self._conversation(folder, number) for number in range(len(lengths))]
        elif "objective=kto" in self.overrides:
            rows = feedback.rows(*((2, length - 2, number % 2 == 0) for number, length in enumerate(lengths)))
        elif re.search("objective=(dpo|simpo|orpo)", self.overrides):
            rows = pairs.pairs(*((2, length // 2 - 1, length // 2 - 1) for length in lengths))
        else:
            rows = [{"input_ids": [number % 100 + 5 for number in range(length)]} for length in lengths]
        settings = {
            "model.name": model_folder,
            "data.path": tiny.write_jsonl(folder / "data.jsonl", rows),
            "data.max_length": self.length,
            "data.packing": False,
            "data.shuffle": False,
            "train.batch_size": self.sequences,
            "train.steps": STEPS,
            "output.dir": folder / "run",
        }
        return [*(f"{key}={value}" for key, value in settings.items()), *self.overrides.split(), "--host-memory=1TB"]

    def _conversation(self, folder, number):
        """Return a row whose images have a megapixel each in the first step, and are narrower in each later step."""
        names = [f"{number}-{index}.png" for index in range(self.images)]
        for index, name in enumerate(names):
            Image.new("RGB", (1024 - 32 * (number // self.sequences), 1024), (number, index, 0)).save(folder / name)
        turns = [{"role": "user", "content": "<image>" * self.images}, {"role": "assistant", "content": "a" * 900}]
        return {"messages": turns, "images": names}

    def train(self, model_folder, folder, *others, saves=False):
        finished = self.machine(folder).run("train", *self.arguments(model_folder, folder), *others, saves=saves)
        assert finished.process.returncode == 0, finished.process.stderr[-4000:]
        return Trained(self, finished, folder / "run")


@dataclass(frozen=True)
class Trained:
    job: Job
    finished: Finished
    run: Path

    @property
    def plan(self):
        return json.loads((self.run / "plan.json").read_text())

    @property
    def logs(self) -> list[Log]:
        return [self.finished.log(rank) for rank in range(self.job.count)]

    @property
    def kernels(self):
        return {kernel["operation"]: kernel["name"] for kernel in self.plan["kernels"]}

    def memory_over_plan(self, kind="allocated"):
        devices = self.plan["devices"]
        return [self.finished.recorded("memory", one["rank"])[kind] / one["peak_bytes"] for one in devices]

    def assert_nccl_matches(self):
        assert mismatched_nccl_calls(self.logs) == []

    def assert_sound(self):
        self.assert_nccl_matches()
        assert self.finished.log("launcher").of_kind("context") == []
        for rank, log in enumerate(self.logs):
            steps = log.spans("step")
            waits = [step.without_waits_in("tower").waits_inside for step in steps[2:]]
            assert log.of_kind("context") == [[str(rank)]]
            assert waits == [self.job.waits_inside] * (STEPS - 2)
            assert [kernel for step in steps[2:] for kernel in step.of_kind("compile")] == []
        # Of spread experts, only the first rank gets as many tokens as the plan has room for.
        judged = self.memory_over_plan()[: 1 if self.plan["layout"]["expert"] > 1 else None]
        assert min(judged) >= 0.97 and max(self.memory_over_plan()) <= 1.03, self.memory_over_plan()
        for device, reserved in zip(self.plan["devices"], self.memory_over_plan("reserved"), strict=True):
            allowed = (1 + FRAGMENTATION) * device["peak_bytes"] + device["cached_bytes"]
            assert reserved * device["peak_bytes"] <= allowed
        if self.job.has_compiler:
            assert "does not run" not in self.finished.process.stderr
