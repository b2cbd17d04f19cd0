"""What a rank does once it has started: check the devices, and then perhaps train."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

from launcher.cluster.membership import Membership
from launcher.cluster.slurm.allocation import Allocation
from launcher.cluster.slurm.queue import TimeLimit
from launcher.cluster.watchdog import Watchdog
from launcher.errors import Refusal, RunFailed, first_line
from launcher.hardware.devices import Device, Hardware
from launcher.hardware.meters import Activity
from launcher.layout import Plan
from launcher.planning.preparation import explain_out_of_memory, plan_for_kernel
from launcher.planning.request import Request
from launcher.strategies.base import gather_from_ranks
from launcher.training.attention_choice import AttentionTrial, choose_attention_kernel
from launcher.training.checks import LINK_ADVICE, check_arithmetic, check_links
from launcher.training.job import Job
from launcher.training.kernel_checks import Arithmetic
from launcher.training.loop import run_job
from launcher.units import format_bytes

CHECK_SECONDS = 120


@dataclass(frozen=True)
class Duty(ABC):
    hardware: Hardware
    stall_timeout: float

    def perform(self, membership: Membership) -> None:
        device = self.hardware.devices[membership.rank]
        activity = Activity(device.torch_device())
        membership.meet("ready")  # Watching starts only now, since importing or downloading may take any time.
        with Watchdog(membership, activity, self.stall_timeout) as watchdog:
            watchdog.begin_checks(min(CHECK_SECONDS, self.stall_timeout), LINK_ADVICE)
            with membership.process_group(device):
                activity.beat("the start-up checks")
                check_links(self.hardware)
                watchdog.end_checks()  # A kernel may first have to be compiled, which can take minutes.
                activity.beat("the checks of the kernels")
                self.work(device, activity)

    @abstractmethod
    def work(self, device: Device, activity: Activity) -> None:
        """Check the kernels, and do whatever follows."""


@dataclass(frozen=True)
class Checkup(Duty):
    """The attention kernel that each trial ends with is written to `report`, a line each."""

    arithmetic: list[Arithmetic]
    trials: list[AttentionTrial]
    report: Path

    def work(self, device: Device, activity: Activity) -> None:
        for arithmetic in self.arithmetic:
            check_arithmetic(device, arithmetic)
        chosen = [choose_attention_kernel(device, trial, activity.beat) for trial in self.trials]
        if dist.get_rank() == 0:
            self.report.write_text("\n".join(chosen))


@dataclass(frozen=True)
class Training(Duty):
    job: Job
    request: Request

    def work(self, device: Device, activity: Activity) -> None:
        with torch.random.fork_rng(devices=[]):
            job = self._checked_job(device, activity)
        try:
            run_job(job, device, activity, TimeLimit(Allocation.here()).ends_within)
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
            planned = job.plan.devices[self.hardware.devices.index(device)]
            happened = (
                f"{device.label} ran out of memory during {activity.doing}: {first_line(error)[:200]}\n"
                f"  The plan predicted {format_bytes(planned.needed_bytes)} of {format_bytes(planned.capacity_bytes)}. "
                "Another program may have taken memory since, or the prediction was low."
            )
            activity.beat()
            advice = explain_out_of_memory(job, self.hardware, self.request.hardware)
            raise RunFailed(f"{happened}\n  {advice}") from None

    def _checked_job(self, device: Device, activity: Activity) -> Job:
        """Check the job's kernels. If attention gets another than the plan's, the first rank plans for that one."""
        job, plan, traits = self.job, self.job.plan, self.job.blueprint.traits
        options = job.recipe.resolved_optimizer, plan.liger, plan.compile, plan.offloads_activations
        check_arithmetic(device, Arithmetic(plan.precision, traits.logits, *options, bool(job.blueprint.quantization)))
        if not traits.attention:
            return job
        kernel = choose_attention_kernel(device, AttentionTrial.of(job), activity.beat)
        if kernel == plan.attention:
            return job
        activity.beat(f"planning for the {kernel} kernel")
        outcome: Plan | Refusal | None = None
        if dist.get_rank() == 0:
            try:
                outcome = plan_for_kernel(job, self.hardware, self.request, kernel)
            except Refusal as refusal:
                outcome = refusal
        outcome = gather_from_ranks(outcome)[0]
        if isinstance(outcome, Refusal):
            raise outcome
        assert outcome
        return replace(job, plan=outcome)


def _is_out_of_memory(error: BaseException | None) -> bool:
    """The pipeline's schedule wraps the errors of a stage."""
    if error is None:
        return False
    is_direct = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
    return is_direct or _is_out_of_memory(error.__cause__)
