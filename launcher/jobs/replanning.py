"""Planning a job again once its ranks have learnt more: other kernels, or too little memory."""

import logging

import torch
import torch.distributed as dist

from launcher.errors import Refusal, first_line
from launcher.hardware.devices import Hardware
from launcher.hardware.inventory import HardwareFlags
from launcher.jobs.prepare import set_workload
from launcher.planning.decision import Decision
from launcher.planning.planner import Planner
from launcher.plans import KernelChoice, Plan
from launcher.reporting.plan import describe_plan
from launcher.request import Request
from launcher.training.job import Job
from launcher.units import format_bytes, format_seconds

log = logging.getLogger(__name__)


def explain_out_of_memory(error: BaseException, doing: str, job: Job, hardware: Hardware, request: Request) -> str:
    """Say what happened on this rank, what the plan had predicted, and what to try next."""
    device, planned = hardware.devices[dist.get_rank()], job.plan.devices[dist.get_rank()]
    advice = _decision_again(job, hardware, request.hardware, job.plan.kernels).after_running_out(job.plan)
    return (
        f"{device.label} ran out of memory during {doing}: {first_line(error)[:200]}\n"
        f"  The plan predicted {format_bytes(planned.needed_bytes)} of {format_bytes(planned.capacity_bytes)}. "
        f"Another program may have taken memory since, or the prediction was low.\n  {advice}"
    )


def plan_for_kernels(
    job: Job, hardware: Hardware, request: Request, kernels: tuple[KernelChoice, ...]
) -> Plan | Refusal:
    """Plan a job again for other kernels, on the same layout if that still fits, and record that plan."""
    try:
        plan = _decision_again(job, hardware, request.hardware, kernels).plan(job.steps, request.force, job.plan.choice)
    except Refusal as refusal:
        return refusal
    job.folder.write_json("plan.json", plan.as_json())
    kernel = " and ".join(dict.fromkeys(one.name for one in kernels if one not in job.plan.kernels))
    if plan.choice == job.plan.choice:
        log.info("With the %s kernel, a step should take about %s.", kernel, format_seconds(plan.step_seconds))
    else:
        log.info("The %s kernel needs more memory, so the plan has changed.\n%s", kernel, describe_plan(plan))
    return plan


def _decision_again(job: Job, hardware: Hardware, flags: HardwareFlags, kernels: tuple[KernelChoice, ...]) -> Decision:
    planner = Planner(job.spec, kernels)
    set_workload(planner, job.recipe, job.corpus, job.eval_corpus)
    return Decision(planner, job.recipe, hardware, flags)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Say whether an error is for lack of memory, or wraps one that is, as a pipeline's schedule does."""
    if error is None:
        return False
    is_direct = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
    return is_direct or is_out_of_memory(error.__cause__)
