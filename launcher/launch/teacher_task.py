"""The first part of each rank's work in a distillation job: the teacher's pass."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from launcher.data.batches import SequenceSet
from launcher.errors import RunFailed, Stopped
from launcher.hardware.devices import Device
from launcher.hardware.heap import release_freed_memory
from launcher.hardware.meters import Activity
from launcher.launch.planned_task import PlannedTask
from launcher.objectives.base import Objective
from launcher.parallel.plans import KernelChoice, Plan
from launcher.planning.decision import Decision
from launcher.planning.planner import Planner
from launcher.training.job import Job, PlannedModel
from launcher.training.run import load_model
from launcher.training.save_policy import EndsWithin
from launcher.training.teacher_pass import TeacherPass
from launcher.training.trainer import Trainer
from launcher.utils import signals

StudentJob = TypeVar("StudentJob", bound=PlannedModel)


def with_teacher_states(
    task: PlannedTask,
    job: StudentJob,
    needed: list[SequenceSet],
    device: Device,
    activity: Activity,
    ends_within: EndsWithin = lambda seconds: False,
) -> StudentJob:
    """Run the teacher on the `needed` sequences that are not stored. Return the job, which then knows the stores."""
    teaching = job.teacher
    assert teaching and job.plan.teacher
    plan = job.plan.teacher.plan
    # An evaluation has no run folder, and can be interrupted anywhere.
    run, step = (job.folder.path, job.steps_done) if isinstance(job, Job) else (None, 0)

    def load_teacher(objective: Objective) -> Trainer:
        if not plan:
            raise RunFailed(f"states were deleted from {teaching.folder} as the job began. Run the command again.")
        teacher = PlannedModel(
            recipe=teaching.teacher.recipe_for(job.recipe, job.plan.precision, len(plan.devices)),
            spec=teaching.teacher.spec,
            plan=plan,
            corpus=job.corpus,
            eval_corpus=job.eval_corpus,
            weight_files=teaching.weight_files,
            resumed=None,
        )
        of_teacher = _TeacherTask(task.hardware, task.stall_timeout, teacher, task.request, task)
        teacher = replace(teacher, plan=of_teacher.checked_plan(device, activity))
        release_freed_memory(True)
        with signals.interruptible(run, step) if run else nullcontext():
            trainer = load_model(teacher, objective, device.torch_device(), activity)
        planned = teacher.plan.tightest
        release_freed_memory(device.type == "cpu" and planned.peak_bytes > planned.capacity_bytes / 8)
        return trainer

    stopped = partial(Stopped, run=run, step=step, has_advanced=True)
    teacher_pass = TeacherPass(job, load_teacher, activity, ends_within, stopped)
    with task.explaining_out_of_memory(plan or job.plan, activity, _after_running_out):
        return replace(job, teacher=replace(teaching, contents=teacher_pass.run(needed)))


def _after_running_out(plan: Plan) -> str:
    limit = int(0.85 * plan.tightest.needed_bytes) // 2**10
    return f"That was the teacher. Add --memory-limit {limit}KiB to plan it smaller, or use more devices."


@dataclass(frozen=True)
class _TeacherTask(PlannedTask):
    """Tests the kernels of the teacher's plan, and plans the teacher again if one fails. `job` is the teacher."""

    student: PlannedTask

    def planner(self) -> Planner:
        return self.student.planner().of_teacher(self.student.job.recipe)

    def _decision(self, kernels: tuple[KernelChoice, ...]) -> Decision:
        planner = replace(self.planner(), kernels=kernels)
        return Decision(planner, self.job.recipe, self.hardware, self.request.hardware, finds_fixes=False)

    def work(self, device: Device, activity: Activity) -> None:
        raise NotImplementedError("The teacher's pass is part of the student's task.")

    def on_this_node(self, node: str) -> "_TeacherTask":
        return self
