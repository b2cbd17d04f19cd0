"""`shardfit train`: one process prepares the job, and then each rank checks its kernels and runs it.

`start.py` comes here when the command was started alone. Under torchrun or srun, `joined.py` takes the same steps.
"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from launcher.commands.prepare import JobInputs, workload_of
from launcher.commands.samples import write_samples
from launcher.data.batches import make_sequences
from launcher.errors import Refusal
from launcher.events import Notify
from launcher.hardware.devices import Device, Hardware
from launcher.hardware.inventory import find_hardware
from launcher.hardware.meters import Activity, release_tensors
from launcher.launch.local import launch_here
from launcher.launch.membership import Membership
from launcher.launch.planned_task import PlannedTask
from launcher.launch.relay import send_event
from launcher.launch.slurm.allocation import Allocation
from launcher.launch.slurm.grant import check_every_gpu_works
from launcher.launch.slurm.queue import TimeLimit
from launcher.parallel.collectives import barrier
from launcher.planning.workload import Workload
from launcher.preparation.disk_space import check_room
from launcher.preparation.request import Request
from launcher.preparation.run_start import write_start
from launcher.preparation.stored_run import find_checkpoint, resumption_notes, wants_restart
from launcher.recipe.saved import portable_yaml
from launcher.reporting.plan import describe_plan
from launcher.reporting.trackers import check_installed
from launcher.runs.checkpoints.state import check_shapes
from launcher.runs.dependents import runs_that_need
from launcher.runs.folder import RunFolder
from launcher.runs.lock import RunLock, check_still_held
from launcher.training.job import Job
from launcher.training.loop import run_job
from launcher.utils import signals
from launcher.utils.disk import explaining_no_room
from launcher.utils.model_files import CONFIG
from launcher.utils.terminal import show_messages
from launcher.utils.units import counted

log = logging.getLogger(__name__)

_FEW_STEPS = 20


def train_on_this_machine(request: Request, notify: Notify | None) -> Path:
    show_messages()
    with RunLock() as lock:
        with signals.interruptible():
            hardware = find_hardware(request.hardware, to_run=True)
            job = prepare_job(request, hardware, lock)
        if not isinstance(job, Job):
            return job.path
        with job.folder.recording_an_early_end():
            launch_here(TrainingTask(hardware, request.stall_timeout, job, request), hardware.devices, notify)
        return job.folder.path


def prepare_job(request: Request, hardware: Hardware, lock: RunLock) -> Job | RunFolder:
    """Make the job, with its run folder locked and begun; or return just the folder, if that run is finished.

    The cheap checks come first, so that a refusal costs no download.
    """
    check_every_gpu_works(hardware, Allocation.here())
    check_installed(request.recipe.output.trackers)
    inputs = JobInputs(request)
    recipe = inputs.recipe
    decision = inputs.decision(hardware)
    corpus, eval_corpus = inputs.tokenize()
    settings, steps = inputs.settings, inputs.steps or 0

    folder = inputs.folder()
    folder.check_inputs_are_safe(recipe)
    restart, resumed = wants_restart(request, folder), None
    if not restart and folder.is_finished(settings, steps, recipe):
        log.info("This run is already finished. To train it again, add --restart.")
        return folder
    if folder.record():
        lock.acquire(folder.path)
        resumed = (
            None
            if restart
            else find_checkpoint(folder, recipe, settings, steps, corpus.digest, inputs.spec.source.has_tokenizer())
        )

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
        is_auto = recipe.train.batch_size == "auto"
        advice = "Raise train.epochs." if is_auto else "Use train.batch_size=auto, or raise train.epochs."
        log.warning("%s will teach the model little. %s", counted(steps, "step"), advice)
    for other in runs_that_need(folder.model, but_for=folder.path) if (folder.model / CONFIG).is_file() else []:
        log.warning(
            "%s was trained on %s, which this run will move aside. shardfit finds it there. For any other program, "
            "export that run again afterwards.",
            other,
            folder.model,
        )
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
        identity = inputs.claim(folder, steps_done)
        folder.rewind(steps_done, portable_yaml(recipe, corpus.fingerprint), plan.as_json())
        write_start(folder, inputs.spec, recipe, corpus.has_conversations, identity)
    best = folder.checkpoints.best_kept(resumed.manifest.evaluations) if resumed and recipe.keeps_best else None
    return Job(
        recipe=recipe,
        spec=inputs.spec.with_adapter_in(folder.start.adapter) if recipe.model.adapter else inputs.spec,
        plan=plan,
        corpus=corpus,
        eval_corpus=eval_corpus,
        weight_files=weight_files,
        resumed=resumed,
        folder=folder,
        steps=steps,
        settings=settings,
        lock_token=lock.token,
        identity=identity,
        reference=inputs.reference(),
        best_step=best,
        model_step=(folder.record() or {})["model_step"],
        has_callbacks=request.has_callbacks,
        profiles=request.profile,
    )


@dataclass(frozen=True)
class TrainingTask(PlannedTask):
    """What each rank does with a job. Without `notify`, any callbacks are reached through `store`."""

    job: Job
    notify: Notify | None = None
    store: Any = None

    def perform(self, membership: Membership) -> None:
        PlannedTask.perform(replace(self, store=membership.store), membership)
        if membership.rank == 0 and self.job.recipe.output.prompts:
            write_samples(self.job, self.request)

    def work(self, device: Device, activity: Activity) -> None:
        job = replace(self.job, plan=self.checked_plan(device, activity))
        if job.plan is not self.job.plan and dist.get_rank() == 0:
            job.folder.write_json("plan.json", job.plan.as_json())
        notify = (self.notify or partial(send_event, self.store, activity.beat)) if job.has_callbacks else None
        with self.explaining_out_of_memory(job.plan, activity):
            run_job(job, self.hardware, activity, TimeLimit(Allocation.here()).ends_within, notify)
        if job.recipe.output.prompts:  # The first rank answers them, and may need every device.
            release_tensors(device.torch_device())
            barrier()

    def workload(self) -> Workload:
        return workload_of(list(filter(None, make_sequences(self.job.corpus, self.job.eval_corpus, self.job.recipe))))
