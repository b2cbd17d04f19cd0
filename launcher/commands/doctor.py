"""`shardfit doctor`: check this machine's devices, the links between them, and the kernels, without training."""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from launcher.hardware.devices import Device, Hardware, choose_precision
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.hardware.meters import Activity
from launcher.kernels.attention.backends import KernelNeeds
from launcher.launch.local import launch_here
from launcher.launch.rank_task import RankTask
from launcher.model.forward.logits import LogitRule
from launcher.model.traits import AttentionSite
from launcher.model.weights.formats.four_bit import FourBit
from launcher.parallel.plans import KernelChoice
from launcher.planning.fused_kernels import every_fused_kernel
from launcher.planning.kernels import usable_kernels
from launcher.recipe.compose import load_recipe
from launcher.training.checks.attention_choice import AttentionTrial, choose_attention_kernel
from launcher.training.checks.doctor import topology, versions
from launcher.training.checks.fused_choice import choose_fused_kernels
from launcher.training.checks.kernel_checks import KernelsInUse
from launcher.training.checks.links import check_arithmetic
from launcher.utils.units import format_bytes, number_ranges

# The job is ended if no rank makes progress for this many seconds. The timeout is long because some kernels are
# compiled when they are first used.
_KERNEL_SECONDS = 600


def doctor(cpu_ranks: int | None, findings: dict[str, Any], say: Callable[[str], None]) -> None:
    """Check this machine's devices, the links between them, and the compute kernels, such as attention.

    Each result is added to `findings` and printed through `say` at once, so that it is not lost if a later check fails.
    """
    findings["versions"] = versions()
    say(", ".join(f"{name} {number or 'absent'}" for name, number in findings["versions"].items()))

    hardware = find_hardware(HardwareFlags(cpu_ranks), to_run=True)
    findings |= topology(hardware)
    for device in findings["devices"]:
        say(_describe_device(device, hardware.on_gpus))
    link = f"Link: {hardware.link}. Host memory: {format_bytes(hardware.host_bytes or 0)}."
    say("\n".join([link, *hardware.notes]))

    kernels = findings["kernels"] = run_checks(hardware)
    say(f"Passed: distinct devices, copies between each pair, a sum over all, the loss, {', '.join(kernels)}.")


def _describe_device(device: dict[str, Any], is_gpu: bool) -> str:
    details = [f"{format_bytes(device['usable_bytes'])} usable"]
    if is_gpu:
        peers = number_ranges(device["peers"]) or "no card"
        major, minor = device["capability"]
        details += [f"capability {major}.{minor}", f"copies directly to {peers}", device["uuid"]]
    return f"{device['index']}: {device['name']}, {', '.join(details)}"


def run_checks(hardware: Hardware) -> list[str]:
    """Test the links and compute kernels on every device, and return the names of the kernels that passed.

    The attention kernels are tested both with and without logit soft-capping.
    """
    precision = choose_precision("auto", hardware)
    optimizer = load_recipe(None, ["model.name=none"]).optimizer
    arithmetic = []
    trials = []
    notes = []
    for softcap in (False, True):
        logits = LogitRule(cap=30.0 if softcap else None)
        arithmetic.append(
            KernelsInUse(precision, logits, optimizer, offloads_activations=True, quantizes=True, make_format=FourBit)
        )
        needs = KernelNeeds(hardware.oldest_capability, precision != "fp32", 128, softcap, False)
        kernels, broken = usable_kernels("auto", needs)
        site = AttentionSite(heads=32, num_kv_heads=8, head_dim=128, window=None, softcap=softcap, dropout=False)
        trials.append(AttentionTrial(tuple(kernels), precision, (site,), (8192,)))
        notes += broken
    for note in dict.fromkeys(notes):
        print(note, file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="shardfit-") as scratch:
        report = Path(scratch) / "kernels"
        task = DoctorTask(
            hardware, _KERNEL_SECONDS, arithmetic, trials, every_fused_kernel(hardware, precision), report
        )
        launch_here(task, hardware.devices)
        return report.read_text().splitlines()


@dataclass(frozen=True)
class DoctorTask(RankTask):
    """Tests the compute kernels on each rank, and chooses a working kernel for each operation, such as attention.

    Rank 0 writes the names of the chosen kernels to the file `report`.
    """

    arithmetic: list[KernelsInUse]
    trials: list[AttentionTrial]
    fused: list[KernelChoice]
    report: Path

    def work(self, device: Device, activity: Activity) -> None:
        for arithmetic in self.arithmetic:
            check_arithmetic(device, arithmetic)
        chosen = [
            f"{choose_attention_kernel(device, trial, activity.beat)} attention in {trial.precision}"
            for trial in self.trials
        ]
        fused = choose_fused_kernels(device, self.fused, self.arithmetic[0], activity.beat)
        chosen += [f"{operation} by {kernel}" for operation, kernel in fused.items()]
        if dist.get_rank() == 0:
            self.report.write_text("\n".join(dict.fromkeys(chosen)))
