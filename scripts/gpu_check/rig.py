"""What every check works with: the device, a folder, random models and data, and a way to train."""

import json
import os
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import launcher
from launcher.hardware.devices import DTYPES, Hardware, choose_precision
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.parallel.plans import Precision

Figures = dict[str, Any]
Checks = dict[str, Callable[[], Figures]]


class Skipped(Exception):
    """The check cannot run on this machine."""


class Missed(Exception):
    """The check ran to its end, and its result is not good enough."""

    def __init__(self, reason: str, figures: Figures | None = None) -> None:
        super().__init__(reason)
        self.figures = figures or {}


@dataclass(frozen=True)
class Rig:
    folder: Path
    is_rehearsal: bool
    is_patient: bool

    @property
    def rank(self) -> int:
        return int(os.environ["RANK"])

    @property
    def cpu_ranks(self) -> int | None:
        return 1 if self.is_rehearsal else None

    @property
    def hardware(self) -> Hardware:
        return find_hardware(HardwareFlags(self.cpu_ranks), to_run=True)

    @property
    def device(self) -> torch.device:
        return self.hardware.devices[0].torch_device()

    @property
    def precision(self) -> Precision:
        """The 16-bit type that a run on this card gets. A rehearsal uses an H100's."""
        return "bf16" if self.is_rehearsal else choose_precision("auto", self.hardware)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def random_model(self, name: str, config: Any) -> Path:
        """Save a model whose tensors of one shape share their random values, so that a large one is written quickly."""
        folder = self.folder / name
        if not (folder / "config.json").exists():
            with torch.device("meta"):
                shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
            torch.manual_seed(0)
            values = {
                shape: torch.ones(shape) if len(shape) == 1 else 0.02 * torch.randn(shape, device=self.device)
                for shape in dict.fromkeys(tensor.shape for tensor in shapes.values())
            }
            values = {shape: value.to(self.dtype).cpu() for shape, value in values.items()}
            torch.cuda.empty_cache()  # Or the plan would take what torch has cached for another program's.
            folder.mkdir(exist_ok=True)
            torch.save({key: values[tensor.shape] for key, tensor in shapes.items()}, folder / "pytorch_model.bin")
            config.save_pretrained(folder)
        return folder

    def random_data(self, lengths: list[int], vocabulary: int) -> Path:
        chance, file = random.Random(0), self.folder / "data.jsonl"
        rows = ({"input_ids": chance.choices(range(vocabulary), k=length)} for length in lengths)
        file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return file

    def train(self, overrides: list[str], memory_limit: int | None = None) -> Figures:
        """Train on one rank in this process. Returns the run's `plan`, `audit` and `metrics`."""
        run = self.folder / "run"
        shutil.rmtree(run, ignore_errors=True)
        overrides = [f"train.precision={self.precision}", f"output.dir={run}", "data.shuffle=false", *overrides]
        try:
            launcher.train(None, overrides, cpu_ranks=self.cpu_ranks, memory_limit=memory_limit)
        except launcher.Refusal as refusal:
            if refusal.code in ("does-not-fit", "replicates") and not self.is_rehearsal:
                raise Skipped(f"it does not fit this machine: {refusal}") from None
            raise
        files = {name: json.loads((run / f"{name}.json").read_text()) for name in ("plan", "audit")}
        return files | {"metrics": [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]}


def planned(plan: dict[str, Any]) -> Figures:
    """The choices of a plan that bear on its speed and memory."""
    keys = ("attention", "recompute", "keep_attention", "tile", "pair_layers", "offload", "micro_batch_size", "liger")
    return {key: plan[key] for key in keys}
