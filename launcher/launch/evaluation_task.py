"""The work that each rank does in an evaluation job."""

from dataclasses import dataclass, replace

from launcher.errors import BadInput
from launcher.hardware.devices import Device
from launcher.hardware.meters import Activity
from launcher.launch.planned_task import PlannedTask
from launcher.launch.teacher_task import with_teacher_states
from launcher.planning.planner import Planner
from launcher.preparation.evaluation import evaluation_corpus, evaluation_planner, evaluation_sequences
from launcher.results.judging.assessment import Losses
from launcher.training.evaluation import run_evaluation
from launcher.training.job import Evaluation
from launcher.utils import signals


@dataclass(frozen=True)
class EvaluationTask(PlannedTask):
    job: Evaluation

    @signals.interruptible()
    def work(self, device: Device, activity: Activity) -> Losses:
        job = replace(self.job, plan=self.checked_plan(device, activity))
        sequences = evaluation_sequences(job.recipe, job.corpus)
        if job.teacher:
            job = with_teacher_states(self, job, [sequences], device, activity)
        with self.explaining_out_of_memory(job.plan, activity):
            return run_evaluation(job, sequences, device.torch_device(), activity)

    def planner(self) -> Planner:
        return evaluation_planner(self.job.recipe, self.job.spec, self.job.corpus, self.job.teacher)

    def on_this_node(self, node: str) -> "EvaluationTask":
        job = self.job
        corpus = evaluation_corpus(job.recipe, job.spec)
        if corpus.digest != job.corpus.digest:
            raise BadInput(
                f"the data gives other tokens on {node} than on the first node. Give them all the same data."
            )
        teacher = job.teacher and job.teacher.on_this_node()
        job = replace(job, corpus=corpus, weight_files=job.spec.source.weight_files(), teacher=teacher)
        return replace(self, job=job)
