"""`shardfit train`: one process prepares the job, and then each rank checks its kernels and runs it.

`start.py` comes here when the command was started alone. Under torchrun or srun, `joined.py` takes the same steps.
"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from launcher import signals
from launcher.checks.attention_choice import AttentionTrial, choose_attention_kernel
from launcher.checks.kernel_checks import KernelsInUse
from launcher.checks.links import check_arithmetic
from launcher.checks.recurrent_choice import choose_recurrent_kernel
from launcher.cluster.local import launch_here
from launcher.cluster.rank_task import RankTask
from launcher.cluster.slurm.allocation import Allocation
from launcher.cluster.slurm.grant import check_every_gpu_works
from launcher.cluster.slurm.queue import TimeLimit
from launcher.disk import explaining_no_room
from launcher.errors import Refusal, RunFailed
from launcher.hardware.devices import Device, Hardware
from launcher.hardware.inventory import find_hardware
from launcher.hardware.meters import Activity
from launcher.jobs.disk_space import check_room
from launcher.jobs.prepare import JobInputs
from launcher.jobs.replanning import explain_out_of_memory, is_out_of_memory, plan_for_kernels
from launcher.jobs.resuming import find_checkpoint, resumption_notes, wants_restart
from launcher.parallel.collectives import gather_from_ranks
from launcher.plans import ATTENTION, KernelChoice, Plan
from launcher.recipe.saved import portable_yaml
from launcher.reporting.plan import describe_plan
from launcher.reporting.terminal import show_messages
from launcher.reporting.trackers import check_installed
from launcher.request import Request
from launcher.runs.checkpoints.state import check_shapes
from launcher.runs.folder import RunFolder
from launcher.runs.lock import RunLock, check_still_held
from launcher.training.job import Job
from launcher.training.loop import run_job
from launcher.units import counted

log = logging.getLogger(__name__)

_FEW_STEPS = 20


def train_on_this_machine(request: Request) -> Path:
    show_messages()
    with RunLock() as lock:
        with signals.interruptible():
            hardware = find_hardware(request.hardware, to_run=True)
            job = prepare_job(request, hardware, lock)
        if not isinstance(job, Job):
            return job.path
        launch_here(TrainingTask(hardware, request.stall_timeout, job, request), hardware.devices)
        return job.folder.path


def prepare_job(request: Request, hardware: Hardware, lock: RunLock) -> Job | RunFolder:
    """Make the job, with its run folder locked and begun; or return just the folder, if that run is finished.

    The cheap checks come first, so that a refusal costs no download.
    """
    check_every_gpu_works(hardware, Allocation.here())
    check_installed(request.recipe.output.trackers)
    recipe, inputs = request.recipe, JobInputs(request)
    decision = inputs.decision(hardware)
    corpus, eval_corpus = inputs.tokenize()
    settings, steps = inputs.settings(), inputs.steps or 0

    folder = RunFolder.of(recipe, settings, request.attempt.array_task)
    restart, resumed = wants_restart(request, folder), None
    if not restart and folder.is_finished(settings, steps):
        log.info("This run is already finished. To train it again, add --restart.")
        return folder
    if folder.record():
        lock.acquire(folder.path)
        resumed = None if restart else find_checkpoint(folder, settings, steps, corpus.digest)

    if resumed:
        inputs.planner.spec = inputs.spec.as_trained(resumed.manifest.shapes, recipe)
    make_plan = partial(decision.plan, steps, request.force, resumed.manifest.choice if resumed else None)
    plan, steps_done = make_plan(), resumed.manifest.step if resumed else 0
    if lock.folder:
        folder.checkpoints.clear_up()
    check_room(plan, recipe, folder, steps_done, restart)
    if not resumed and inputs.check_targets(corpus):
        check_room(plan := make_plan(), recipe, folder, steps_done, restart)
    log.info("%s", describe_plan(plan))
    if steps < _FEW_STEPS:
        advice = "Raise train.epochs, or lower train.batch_size."
        log.warning("%s will teach the model little. %s", counted(steps, "step"), advice)
    weight_files, model = inputs.fetch_model()
    if resumed:
        check_shapes(resumed, inputs.spec, model)
        log.info("%s", "\n".join(resumption_notes(resumed, recipe, plan, inputs.spec, model)))

    if not lock.folder:  # Only now, so that a refused job leaves no folder.
        lock.acquire(folder.path)
        if folder.record():
            raise Refusal("duplicate-job", f"another run began in {folder.path} meanwhile. Run the command again.")
    with explaining_no_room(folder.path, "Make room there, or choose another output.dir."):
        check_still_held(folder.path, lock.token)
        if restart:
            folder.checkpoints.empty()
        identity = folder.claim(settings, steps, inputs.spec.defaults, request.attempt.job, is_resumed=bool(resumed))
        folder.rewind(steps_done, portable_yaml(recipe, inputs.revision, corpus.fingerprint), plan.as_json())
    files = corpus, eval_corpus, weight_files, folder
    return Job(recipe, inputs.spec, plan, *files, steps, settings, lock.token, resumed, identity, inputs.reference())


@dataclass(frozen=True)
class TrainingTask(RankTask):
    """What each rank does with a job."""

    job: Job
    request: Request

    def work(self, device: Device, activity: Activity) -> None:
        with torch.random.fork_rng(devices=[]):
            job = replace(self.job, plan=self._checked_plan(device, activity))
        try:
            run_job(job, device, activity, TimeLimit(Allocation.here()).ends_within)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            activity.beat()
            raise RunFailed(explain_out_of_memory(error, activity.doing, job, self.hardware, self.request)) from None

    def _checked_plan(self, device: Device, activity: Activity) -> Plan:
        """Check the job's kernels. If any layer gets another than the plan's, the first rank plans for that one."""
        job, plan, traits = self.job, self.job.plan, self.job.spec.traits
        stored = job.spec.storage if job.recipe.method.name == "lora" else None
        options = plan.liger, plan.compile, plan.offloads_activations, job.spec.is_qlora, stored
        check_arithmetic(device, KernelsInUse(plan.precision, traits.logits, job.recipe.resolved_optimizer, *options))

        def checked(choice: KernelChoice) -> str:
            if choice.operation != ATTENTION:
                return choose_recurrent_kernel(device, choice, traits, plan.precision, activity.beat)
            trial = AttentionTrial.of(plan, choice, traits, job.corpus.lengths)
            return choose_attention_kernel(device, trial, activity.beat)

        kernels = tuple(replace(choice, name=checked(choice)) for choice in plan.kernels)
        if kernels == plan.kernels:
            return plan
        activity.beat("planning for other kernels")
        own = plan_for_kernels(job, self.hardware, self.request, kernels) if dist.get_rank() == 0 else plan
        if isinstance(outcome := gather_from_ranks(own)[0], Refusal):
            raise outcome
        return outcome
