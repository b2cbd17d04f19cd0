"""TensorBoard, W&B and MLflow. A tracker that fails is dropped with a warning: metrics.jsonl has everything."""

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from launcher.errors import BadInput, first_line

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrackedRun:
    """A run as trackers know it. `identity` stays the same when the run resumes, and changes when it restarts."""

    folder: Path
    identity: str
    settings: dict[str, Any]
    steps_done: int


class _Tracker(ABC):
    @abstractmethod
    def __init__(self, run: TrackedRun) -> None: ...

    @abstractmethod
    def add(self, step: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def close(self, is_finished: bool) -> None: ...


class _TensorBoard(_Tracker):
    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.steps_done + 1, flush_secs=10)

    def add(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self, is_finished: bool) -> None:
        self._writer.close()


class _WeightsAndBiases(_Tracker):
    def __init__(self, run: TrackedRun) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "shardfit"),
            name=os.environ.get("WANDB_NAME", run.folder.name),
            id=run.identity,
            resume="allow",
            dir=run.folder,
            config=run.settings,
            settings=wandb.Settings(console="off", quiet=True),
        )
        # Its own step may not go back, and a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def add(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self, is_finished: bool) -> None:
        self._run.finish(exit_code=0 if is_finished else 1)


class _MLflow(_Tracker):
    def __init__(self, run: TrackedRun) -> None:
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        address = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{run.folder.parent / 'mlflow.db'}"
        self._client = client = mlflow.MlflowClient(address)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "shardfit")
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        if earlier := client.search_runs([experiment], f"tags.shardfit = '{run.identity}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
        else:
            self._id = client.create_run(
                experiment, tags={"shardfit": run.identity}, run_name=run.folder.name
            ).info.run_id
            client.log_batch(
                self._id, params=[mlflow.entities.Param(key, str(value)[:500]) for key, value in run.settings.items()]
            )

    def add(self, step: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._client.log_batch(self._id, [Metric(name, value, now, step) for name, value in values.items()])

    def close(self, is_finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_finished else "KILLED")


_TRACKERS: dict[str, type[_Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases, "mlflow": _MLflow}


def check_installed(names: Iterable[str]) -> None:
    for name in names:
        spec = find_spec(name)
        if spec is None or spec.origin is None:  # A folder of logs with that name passes for a package.
            raise BadInput(f"output.trackers has {name}, which is not installed: pip install {name}")


@contextmanager
def tracking(names: Iterable[str], run: TrackedRun) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Start the trackers, and yield what takes each line of metrics."""
    working: dict[str, _Tracker] = {}

    def attempt(name: str, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            working.pop(name, None)
            log.warning("%s failed, and gets no more of this run: %s", name, first_line(error))

    def start(name: str) -> None:
        working[name] = _TRACKERS[name](run)

    def add(line: dict[str, Any]) -> None:
        values = {key: float(value) for key, value in line.items() if value is not None and key != "step"}
        values["tokens_per_second"] = line["tokens"] / line["seconds"]
        for name, tracker in list(working.items()):
            attempt(name, partial(tracker.add, line["step"], values))

    is_finished = False
    try:
        for name in dict.fromkeys(names):
            attempt(name, partial(start, name))
        yield add
        is_finished = True
    finally:
        for name, tracker in list(working.items()):
            attempt(name, partial(tracker.close, is_finished))
