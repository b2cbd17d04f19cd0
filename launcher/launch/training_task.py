"""The work that each rank does in a training job."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch.distributed as dist

from launcher.data.batches import make_sequences
from launcher.errors import BadInput
from launcher.events import Notify
from launcher.hardware.devices import Device
from launcher.hardware.meters import Activity, release_tensors
from launcher.launch.job_key import VISIBLE_SECONDS
from launcher.launch.membership import Membership
from launcher.launch.planned_task import PlannedTask
from launcher.launch.relay import send_event
from launcher.launch.slurm.allocation import Allocation
from launcher.launch.slurm.queue import TimeLimit
from launcher.launch.teacher_task import with_teacher_states
from launcher.parallel.collectives import barrier
from launcher.planning.planner import Planner
from launcher.preparation.data import load_corpora, survey_data, workload_of
from launcher.preparation.questions import held_out_questions, prompt_load, training_rows
from launcher.preparation.teacher import needed_in_training, teacher_in_training
from launcher.recipe.saved import decisive_settings
from launcher.results.generation.prompt_images import images_of
from launcher.runs.lock import is_held_by
from launcher.training.job import Job
from launcher.training.run import run_job
from launcher.training.samples import write_samples
from launcher.utils import signals


@dataclass(frozen=True)
class TrainingTask(PlannedTask):
    job: Job
    # The job's key-value store. Rank 0 uses it to send events to the user's callbacks, which run in the parent process.
    store: dist.Store | None = None

    def perform(self, membership: Membership) -> Path:
        PlannedTask.perform(replace(self, store=membership.store), membership)
        if membership.rank == 0 and self.job.recipe.output.prompts:
            write_samples(self.job, self.request.hardware, self.request.trust_remote_code)
        return self.job.folder.path

    def work(self, device: Device, activity: Activity) -> None:
        job = replace(self.job, plan=self.checked_plan(device, activity))
        if job.plan is not self.job.plan and dist.get_rank() == 0:
            job.folder.write_json("plan.json", job.plan.as_json())
        ends_within = TimeLimit(Allocation.here()).ends_within
        if job.teacher:
            needed = needed_in_training(job.corpus, job.eval_corpus, job.recipe)
            job = with_teacher_states(self, job, needed, device, activity, ends_within)
        with self.explaining_out_of_memory(job.plan, activity):
            run_job(job, self.hardware, activity, ends_within, self._callbacks(activity))
        # After training, rank 0 generates sample replies to the recipe's `output.prompts`. Generation may need the
        # memory of every device, so every rank frees its tensors first.
        if job.recipe.output.prompts:
            release_tensors(device.torch_device())
            barrier()

    def _callbacks(self, activity: Activity) -> Notify | None:
        if not self.job.has_callbacks:
            return None
        return self.notify or partial(send_event, self.store, activity.beat)

    def planner(self) -> Planner:
        job = self.job
        workload = workload_of(*make_sequences(job.corpus, job.eval_corpus, job.recipe))
        prompts = prompt_load(job.questions, job.recipe, job.spec, job.corpus, job.eval_corpus)
        teacher = None
        if job.teacher:
            teacher = teacher_in_training(job.teacher.teacher, job.recipe, job.corpus, job.eval_corpus)
        return Planner(job.spec, replace(workload, prompts=prompts), teacher=teacher)

    def recording_an_early_end(self) -> AbstractContextManager[None]:
        return self.job.folder.recording_an_early_end()

    def on_this_node(self, node: str) -> "TrainingTask":
        with signals.interruptible(self.job.folder.path, self.job.steps_done):
            return replace(self, job=on_this_node(self.job, node))


def on_this_node(job: Job, node: str) -> Job:
    """Return a copy of the job whose tokenized data and weight files are in this node's own caches.

    Raises `BadInput` if this node cannot see the run folder, or if its data or input files differ from the first
    node's.
    """
    if not is_held_by(job.folder.path, job.lock_token, VISIBLE_SECONDS):
        raise BadInput(
            f"{node} does not see the run folder {job.folder.path} that the first node made. "
            "Put output.dir, or SHARDFIT_RUNS, on a file system that all nodes share."
        )
    try:
        corpus, eval_corpus = load_corpora(job.recipe, job.spec, survey_data(job.recipe, job.spec.traits.vocabulary))
        weight_files = job.spec.source.weight_files()
        teacher = job.teacher and job.teacher.on_this_node()
        questions = job.questions
        if any(images_of(question.prompt) for question in questions):  # An image may be in the first node's cache.
            questions = held_out_questions(job.recipe, job.spec, corpus, eval_corpus)
        prompt_rows = training_rows(job.recipe, job.spec, corpus, eval_corpus) if corpus.images else job.prompt_rows
    except BadInput as error:
        raise BadInput(f"on {node}, {error}") from None
    for key, here, first in (("data.path", corpus, job.corpus), ("data.eval_path", eval_corpus, job.eval_corpus)):
        if here and first and here.digest != first.digest:
            raise BadInput(f"{key} gives other tokens on {node} than on the first node. Give them all the same data.")
    for key, value in decisive_settings(job.recipe).items():
        if value != job.settings.get(key):
            raise BadInput(f"the files of {key} on {node} differ from the first node's. Give them all the same.")
    return replace(
        job,
        corpus=corpus,
        eval_corpus=eval_corpus,
        weight_files=weight_files,
        questions=questions,
        prompt_rows=prompt_rows,
        teacher=teacher,
    )
