"""Sending metrics to TensorBoard, W&B and MLflow. Each tracker has its own thread, so that none can delay a step.

A tracker that fails or hangs is dropped with a warning. No data is lost, because metrics.jsonl has every metric.
"""

import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

from launcher.errors import BadInput, Stopped, first_line

log = logging.getLogger(__name__)

# The number of seconds that an ending run waits for its trackers to send their data. A run that was told to stop waits
# less, because it may soon be killed.
PATIENCE_SECONDS = {"finished": 30.0, "stopped": 10.0}
# The maximum number of steps whose metrics are sent in one request. MLflow limits a request to 1,000 values.
_MOST_AT_ONCE = 50
_Values = dict[int, dict[str, float]]
Ending = Literal["finished", "stopped", "failed"]


@dataclass(frozen=True)
class TrackedRun:
    """The details of a run that experiment trackers need.

    `identity` is the run's id in the tracker. It stays the same when the run resumes, and changes when the run starts
    afresh.
    """

    folder: Path
    identity: str
    settings: dict[str, Any]
    steps_done: int


class _Tracker(ABC):
    module: str

    @abstractmethod
    def __init__(self, run: TrackedRun) -> None: ...

    @abstractmethod
    def add(self, steps: _Values) -> None: ...

    @abstractmethod
    def close(self, ending: Ending) -> None: ...


class _TensorBoard(_Tracker):
    module = "torch.utils.tensorboard"

    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        first_step = run.steps_done + 1 if run.steps_done else 0
        self._writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=first_step, flush_secs=10)

    def add(self, steps: _Values) -> None:
        for step, values in steps.items():
            for name, value in values.items():
                self._writer.add_scalar(name, value, step)

    def close(self, ending: Ending) -> None:
        self._writer.close()


class _WeightsAndBiases(_Tracker):
    module = "wandb"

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
        # A run that resumes from a checkpoint repeats some step numbers, but W&B's built-in step cannot go backwards.
        # So log the step as an ordinary metric, and use that as the x-axis.
        self._run.define_metric("*", step_metric="step")

    def add(self, steps: _Values) -> None:
        for step, values in steps.items():
            self._run.log({"step": step, **values})

    def close(self, ending: Ending) -> None:
        if ending == "stopped":
            # Together with the non-zero exit code below, this makes W&B show the run as preempted and not as failed.
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if ending == "finished" else 1)


class _MLflow(_Tracker):
    module = "mlflow"

    def __init__(self, run: TrackedRun) -> None:
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        address = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{run.folder.parent / 'mlflow.db'}"
        self._client = client = mlflow.MlflowClient(address)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "shardfit")
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        earlier = client.search_runs([experiment], f"tags.shardfit = '{run.identity}'")
        if earlier:
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
        else:
            created = client.create_run(experiment, tags={"shardfit": run.identity}, run_name=run.folder.name)
            self._id = created.info.run_id
            params = [mlflow.entities.Param(key, str(value)[:500]) for key, value in run.settings.items()]
            client.log_batch(self._id, params=params)

    def add(self, steps: _Values) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(name, value, now, step) for step, values in steps.items() for name, value in values.items()]
        self._client.log_batch(self._id, metrics)

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[ending])


_TRACKERS: dict[str, type[_Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases, "mlflow": _MLflow}


def check_installed(names: Iterable[str]) -> None:
    for name in names:
        spec = find_spec(name)
        # If the working directory has a log folder named `wandb`, Python finds it as a namespace package even when W&B
        # is not installed. Such a package has `origin=None`.
        if spec is None or spec.origin is None:
            raise BadInput(f"output.trackers has {name}, which is not installed: pip install {name}")


class _Feeder(threading.Thread):
    """A thread that starts one experiment tracker and passes it the metrics from `queue`.

    The queue's last item is a string that says how the run ended.
    """

    def __init__(self, name: str, run: TrackedRun) -> None:
        super().__init__(name=name, daemon=True)
        self._tracked = run
        self.queue = SimpleQueue[_Values | Ending]()
        # Import the tracker's library in the main thread, because imports in two threads can deadlock. An import error
        # is ignored here, because `run` imports the library again and logs the error then.
        with suppress(Exception):
            import_module(_TRACKERS[name].module)
        self.start()

    def run(self) -> None:
        try:
            tracker = _TRACKERS[self.name](self._tracked)
            steps: _Values = {}
            while not isinstance(item := self.queue.get(), str):
                steps |= item
                if self.queue.empty() or len(steps) >= _MOST_AT_ONCE:
                    tracker.add(steps)
                    steps = {}
            if steps:
                tracker.add(steps)
            tracker.close(item)
        except Exception as error:
            log.warning("%s failed, and gets no more of this run: %s", self.name, first_line(error))


@contextmanager
def tracking(
    names: Iterable[str], run: TrackedRun, beat: Callable[[], None] = lambda: None
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Start the experiment trackers, and yield a function that sends them one step's metrics.

    On exit this waits a limited time for the trackers to finish. While waiting it calls `beat` repeatedly, to show that
    the process is not hung.
    """
    feeders = [_Feeder(name, run) for name in dict.fromkeys(names)]

    def add(line: dict[str, Any]) -> None:
        values = {key: float(value) for key, value in line.items() if value is not None and key != "step"}
        if "tokens" in line:  # The metrics of step 0 come from an evaluation only, and have no token count.
            values["tokens_per_second"] = line["tokens"] / line["seconds"]
        for feeder in filter(_Feeder.is_alive, feeders):
            feeder.queue.put({line["step"]: values})

    ending: Ending = "failed"
    try:
        yield add
        ending = "finished"
    except Stopped:
        ending = "stopped"
        raise
    finally:
        patience = PATIENCE_SECONDS["finished" if ending == "finished" else "stopped"]
        deadline = time.monotonic() + patience
        for feeder in feeders:
            feeder.queue.put(ending)
        for feeder in feeders:
            while feeder.is_alive() and time.monotonic() < deadline:
                beat()
                feeder.join(0.2)
            if feeder.is_alive():
                log.warning(
                    "%s did not answer in %g s, so it lacks steps that metrics.jsonl has.", feeder.name, patience
                )
