"""The per-rank code that training and evaluation share: testing the plan's kernels, and replanning if one fails."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from launcher.errors import Refusal, RunFailed, first_line
from launcher.hardware.devices import Device
from launcher.hardware.meters import Activity, is_out_of_memory
from launcher.launch.rank_task import JobTask
from launcher.parallel.collectives import gather_from_ranks
from launcher.parallel.plans import ATTENTION, KernelChoice, Plan
from launcher.planning.decision import Decision
from launcher.planning.planner import Planner
from launcher.preparation.request import Request
from launcher.reporting.plan import describe_plan
from launcher.training.checks.attention_choice import AttentionTrial, choose_attention_kernel
from launcher.training.checks.fused_choice import choose_fused_kernels
from launcher.training.checks.kernel_checks import KernelsInUse
from launcher.training.checks.links import check_arithmetic
from launcher.training.checks.recurrent_choice import choose_recurrent_kernel
from launcher.training.job import PlannedModel
from launcher.utils.units import format_bytes, format_seconds

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedTask(JobTask):
    """Base class for the work that each rank does in a training or evaluation job that has already been planned."""

    job: PlannedModel
    request: Request

    @abstractmethod
    def planner(self) -> Planner:
        """Rebuild the planner that the job's plan was made with."""

    @torch.random.fork_rng(devices=[])
    def checked_plan(self, device: Device, activity: Activity) -> Plan:
        """Test the plan's kernels on this device, and return the plan to use.

        If a kernel has to be replaced by another, rank 0 makes a new plan and sends it to all ranks.
        """
        job = self.job
        plan = job.plan
        traits = job.spec.traits
        used = KernelsInUse(
            precision=plan.precision,
            logits=traits.logits,
            optimizer=job.recipe.resolved_optimizer,
            compiles=plan.compile,
            offloads_activations=plan.offloads_activations,
            quantizes=job.spec.is_qlora,
            storage=job.spec.storage if job.recipe.method.name == "lora" else None,
            make_format=job.spec.quantization.make_format if job.spec.quantization else None,
        )
        check_arithmetic(device, used)
        fused = choose_fused_kernels(device, plan.kernels, used, activity.beat)

        def checked(choice: KernelChoice) -> str:
            if choice.operation in fused:
                return fused[choice.operation]
            if choice.operation != ATTENTION:
                return choose_recurrent_kernel(device, choice, traits, plan.precision, activity.beat)
            trial = AttentionTrial.of(plan, choice, traits, job.corpus.lengths)
            return choose_attention_kernel(device, trial, activity.beat)

        kernels = tuple(replace(choice, name=checked(choice)) for choice in plan.kernels)
        if kernels == plan.kernels:
            return plan
        activity.beat("planning for other kernels")
        local_outcome = self._plan_for(kernels) if dist.get_rank() == 0 else plan
        outcome = gather_from_ranks(local_outcome)[0]
        if isinstance(outcome, Refusal):
            raise outcome
        return outcome

    @contextmanager
    def explaining_out_of_memory(
        self, plan: Plan, activity: Activity, advise: Callable[[Plan], str] | None = None
    ) -> Iterator[None]:
        """Turn an out-of-memory error into one that shows the predicted memory use and suggests settings to try.

        The suggestion comes from `advise`, or by default from planning the job again.
        """
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            activity.beat()
            device = self.hardware.devices[dist.get_rank()]
            planned = plan.devices[dist.get_rank()]
            advice = (advise or self._decision(plan.kernels).after_running_out)(plan)
            raise RunFailed(
                f"{device.label} ran out of memory during {activity.doing}: {first_line(error)[:200]}\n"
                f"  The plan predicted {format_bytes(planned.needed_bytes)} of {format_bytes(planned.capacity_bytes)}. "
                f"Another program may have taken memory since, or the prediction was low.\n  {advice}"
            ) from None

    def _plan_for(self, kernels: tuple[KernelChoice, ...]) -> Plan | Refusal:
        """Make a new plan that uses `kernels`, keeping the current parallel layout if it still fits in memory."""
        before = self.job.plan
        try:
            plan = self._decision(kernels).plan(before.steps, self.request.force, before.choice)
        except Refusal as refusal:
            return refusal
        kernel = " and ".join(dict.fromkeys(choice.name for choice in kernels if choice not in before.kernels))
        if plan.choice == before.choice:
            log.info("With the %s kernel, a step should take about %s.", kernel, format_seconds(plan.step_seconds))
        else:
            log.info("The %s kernel needs more memory, so the plan has changed.\n%s", kernel, describe_plan(plan))
        return plan

    def _decision(self, kernels: tuple[KernelChoice, ...]) -> Decision:
        planner = replace(self.planner(), kernels=kernels)
        return Decision(planner, self.job.recipe, self.hardware, self.request.hardware)
