"""`shardfit doctor`: the start-up checks alone, on ranks of their own."""

import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch.distributed as dist

from launcher.attention.kernels import KernelNeeds
from launcher.checks.attention_choice import AttentionTrial, choose_attention_kernel
from launcher.checks.kernel_checks import KernelsInUse
from launcher.checks.links import check_arithmetic
from launcher.cluster.local import launch_here
from launcher.cluster.rank_task import RankTask
from launcher.hardware.devices import Device, Hardware, choose_precision
from launcher.hardware.meters import Activity
from launcher.model.logits import LogitRule
from launcher.model.traits import AttentionSite
from launcher.planning.kernels import usable_kernels
from launcher.recipe.compose import load_recipe

# Some kernels are compiled at their first use.
_KERNEL_SECONDS = 600


def run_checks(hardware: Hardware) -> list[str]:
    """Check the devices, and list the kernels used: that of most models here, and that for soft-capped scores."""
    precision = choose_precision("auto", hardware)
    has_liger = find_spec("liger_kernel") is not None and (hardware.oldest_capability or (0, 0)) >= (8, 0)
    optimizer = load_recipe(None, ["model.name=none"]).optimizer
    arithmetic, trials, notes = [], [], []
    for softcap in (False, True):
        logits = LogitRule(cap=30.0 if softcap else None)
        arithmetic.append(
            KernelsInUse(precision, logits, optimizer, has_liger, offloads_activations=True, quantizes=True)
        )
        needs = KernelNeeds(hardware.oldest_capability, precision != "fp32", 128, softcap, False)
        kernels, broken = usable_kernels("auto", needs)
        site = AttentionSite(heads=32, key_heads=8, width=128, window=None, softcap=softcap, dropout=False)
        trials.append(AttentionTrial(tuple(kernels), precision, (site,), (8192,)))
        notes += broken
    for note in dict.fromkeys(notes):
        print(note, file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="shardfit-") as scratch:
        report = Path(scratch) / "kernels"
        launch_here(DoctorTask(hardware, _KERNEL_SECONDS, arithmetic, trials, report), hardware.devices)
        attention = [f"{kernel} attention in {precision}" for kernel in dict.fromkeys(report.read_text().split())]
    return [*attention, "Liger's"] if has_liger else attention


@dataclass(frozen=True)
class DoctorTask(RankTask):
    """Checks the kernels, and writes to `report` the attention kernel that each trial ends with."""

    arithmetic: list[KernelsInUse]
    trials: list[AttentionTrial]
    report: Path

    def work(self, device: Device, activity: Activity) -> None:
        for arithmetic in self.arithmetic:
            check_arithmetic(device, arithmetic)
        chosen = [choose_attention_kernel(device, trial, activity.beat) for trial in self.trials]
        if dist.get_rank() == 0:
            self.report.write_text("\n".join(chosen))
