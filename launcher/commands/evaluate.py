"""`shardfit evaluate`: score a trained model and its base model on some data, using all devices.

One process prepares the job (`preparation/evaluation.py`), and each rank runs it (`training/evaluation.py`).

Modules that import transformers are slow to load, so they are imported inside the functions. Under SLURM, each srun
task imports this module to unpickle the `EvaluationRequest`. Such a task only starts the rank processes, and does not
need transformers.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from launcher.errors import Stopped
from launcher.hardware.devices import Hardware
from launcher.hardware.inventory import HardwareFlags, on_the_cpu_without_gpus
from launcher.launch.job_request import JobRequest
from launcher.launch.origin import sees_all_files
from launcher.launch.start import start_job
from launcher.preparation.evaluation_recipe import evaluation_recipe
from launcher.recipe.layers import Override
from launcher.runs.checkpoints.choosing import CheckpointChoice
from launcher.runs.lock import RunLock

if TYPE_CHECKING:
    from launcher.launch.evaluation_task import EvaluationTask


def evaluate(
    place: str, wanted: CheckpointChoice, overrides: list[Override], hardware: HardwareFlags, **flags: Any
) -> dict[str, Any]:
    """Evaluate a run or a model, and return the dict that `shardfit evaluate --json` prints.

    `place` is the path or name of the run or model. `flags` are keyword arguments for `EvaluationRequest`.
    """
    from launcher.results.locating import held_place
    from launcher.results.opening import recipe_of

    with held_place(place, wanted) as model:
        recipe = evaluation_recipe(partial(recipe_of, model), overrides, must_exist=sees_all_files())
        request = EvaluationRequest(recipe, on_the_cpu_without_gpus(hardware), model=model, **flags)
        try:
            return {"version": 1, "ok": True, "run": place, **start_job(request)}
        except Stopped as stop:
            stop.progress = "The evaluation was not finished."
            raise


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest(JobRequest):
    # The checkpoint, the folder or the Hub repository to evaluate.
    model: str

    is_resumable = False

    def prepare(self, hardware: Hardware, lock: RunLock) -> "EvaluationTask":
        from launcher.launch.evaluation_task import EvaluationTask
        from launcher.preparation.evaluation import prepare_evaluation

        return EvaluationTask(hardware, self.stall_timeout, prepare_evaluation(self, self.model, hardware), self)
