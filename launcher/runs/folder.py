"""The run folder: finding it for a recipe, recording the run's state in run.json, and replacing its files safely."""

import glob
import hashlib
import itertools
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.errors import BadInput, Stopped, first_line
from launcher.model.result_record import ResultRecord, read_result_record
from launcher.recipe.schema import MAYBE_PATH_KEYS, Recipe
from launcher.recipe.scoring import Scoring
from launcher.runs.checkpoints.store import CheckpointStore
from launcher.runs.record import FORMAT_VERSION, REPLACED, place_for_result, read_record
from launcher.runs.replies import ReplyFolder
from launcher.runs.rollouts import RolloutFolder
from launcher.runs.settings import check_same_settings, differences
from launcher.runs.start import Start
from launcher.utils.disk import delete_drafts, drafted_folder, replace_file, replace_json, sync
from launcher.utils.places import runs_folder

log = logging.getLogger(__name__)

# The files at the top of a run folder that are written atomically, through a temporary file.
_DRAFTED_FILES = ("run.json", "plan.json", "recipe.yaml", "audit.json", "samples.json", "job.sbatch", ".requeues.json")


def _ending(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that affect only how a run ends, and not what its training steps compute.

    These are the early-stopping patience, whether the best step becomes the final model, the task metric that picks
    that step, and the prompts for which sample replies are generated at the end.
    """
    settings = {
        "patience": recipe.train.patience,
        "keeps_best": recipe.keeps_best,
        "best_by": recipe.train.best_metric,
        "prompts": recipe.output.prompts,
    }
    return {name: value for name, value in settings.items() if value}


def _inputs(recipe: Recipe) -> list[tuple[str, Any]]:
    """List the recipe's keys that may name a local file or folder, each with its value."""
    inputs = []
    for key in MAYBE_PATH_KEYS:
        section, _, field = key.partition(".")
        inputs.append((key, getattr(getattr(recipe, section), field)))
    inputs += [("data.path", source.path) for source in recipe.data.sources(recipe.data.path)]
    inputs += [("data.eval_path", source.path) for source in recipe.data.sources(recipe.data.eval_path)]
    inputs += [("strategy.config", recipe.strategy.config), ("strategy.device_map", recipe.strategy.device_map)]
    return inputs


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run. The files in it are described in docs/runs.md.

    The caller must hold the folder's `RunLock` before calling a method that writes.
    """

    path: Path

    @classmethod
    def of(cls, recipe: Recipe, settings: dict[str, Any], array_task: str | None = None) -> "RunFolder":
        """Return the run folder for a recipe, which is `output.dir` unless that is `auto`.

        For `auto`, return the folder of an existing run with the same `settings`. If there is no such run, return a new
        folder whose name includes a hash of `settings`.

        `settings` are the values that determine the trained model. `array_task` is added to the folder's name, so that
        the tasks of a SLURM job array get separate folders even if their settings are equal.
        """
        if recipe.output.dir != "auto":
            return cls(Path(recipe.output.dir))
        for folder, record in cls.begun(recipe, array_task):
            if not differences(record["settings"], settings, recipe):
                return folder
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
        return cls(runs_folder() / _name(recipe.name, digest, array_task))

    @classmethod
    def begun(cls, recipe: Recipe, array_task: str | None) -> Iterator[tuple["RunFolder", dict[str, Any]]]:
        """Yield each existing run that this recipe might resume, with the content of its run.json.

        If `output.dir` is `auto`, these are the runs named `<recipe name>-<any hash>[-<array_task>]`. Otherwise only
        the run in `output.dir` is yielded. The runs' settings are not compared with the recipe's.
        """
        if recipe.output.dir == "auto":
            pattern = _name(glob.escape(recipe.name), "[0-9a-f]" * 8, array_task)
            paths = sorted(runs_folder().glob(pattern))
        else:
            paths = [Path(recipe.output.dir)]
        for path in paths:
            # Skip a folder whose run.json is damaged. If the run does use that folder, the damage is reported later.
            with suppress(BadInput):
                if record := read_record(path):
                    yield cls(path), record

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def start(self) -> Start:
        return Start.within(self.path)

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.path)

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples(self) -> Path:
        return self.path / "samples.json"

    @property
    def replies(self) -> ReplyFolder:
        return ReplyFolder(self.path / "replies")

    @property
    def served(self) -> Path:
        """Holds the adapter that a server is sampling with. It is gone between steps."""
        return self.path / ".served"

    @property
    def rollouts(self) -> RolloutFolder:
        return RolloutFolder(self.path / "rollouts")

    @property
    def reference(self) -> Path:
        return self.path / "reference"

    def record(self) -> dict[str, Any] | None:
        return read_record(self.path)

    def check_inputs_are_safe(self, recipe: Recipe) -> None:
        """Raise `BadInput` if this run would overwrite one of its own inputs, or a file that shardfit did not write."""
        has_begun = bool(self.record())
        written = (*REPLACED, self.rollouts.path.name) if recipe.objective.needs.samples_replies else REPLACED
        for (key, value), name in itertools.product(_inputs(recipe), written):
            is_local = isinstance(value, str) and value.startswith("/")
            if is_local and Path(value).resolve().is_relative_to((self.path / name).resolve()):
                raise BadInput(f"{key}={value} is an input, and this run would replace it. Choose another output.dir.")
        if self.start.path.exists() and not self.start.result.is_dir() and has_begun:
            raise BadInput(f"this run would overwrite {self.start.path}, which no run wrote. Move that away.")
        if recipe.output.prompts and self.samples.exists() and not self._has_own_samples():
            raise BadInput(f"output.prompts would overwrite {self.samples}, which no run wrote. Move that file.")
        if recipe.scores_held_out_replies and (foreign := self.replies.foreign_file()):
            raise BadInput(f"train.metrics would overwrite {foreign}, which no run wrote. Move that file.")

    def _has_own_samples(self) -> bool:
        """Return whether samples.json exists and has the form that shardfit writes."""
        with suppress(OSError, ValueError, AttributeError, LookupError, TypeError):
            content = json.loads(self.samples.read_bytes())
            has_our_keys = content.keys() <= {"samples", "problem"}
            return has_our_keys and all("after" in sample for sample in content["samples"])
        return False

    def is_finished(self, settings: dict[str, Any], steps: int | None, recipe: Recipe) -> bool:
        """Return whether this folder already holds a finished run with these settings and this number of steps.

        Raises `BadInput` if the folder holds a run with different settings.
        """
        record = self.record()
        if record is None:
            return False
        advice = (
            f"Choose another output.dir, go on as it began with `shardfit train {self.path}`, or add --restart to "
            "begin afresh there."
        )
        check_same_settings(self.path, record["settings"], settings, recipe, advice)
        is_same = record["steps"] == steps and record.get("ending", {}) == _ending(recipe)
        has_samples = self.samples.exists() or not recipe.output.prompts
        return record["finished"] and is_same and has_samples and self.model.is_dir()

    def claim(
        self,
        recipe: Recipe,
        settings: dict[str, Any],
        defaulted: dict[str, Any],
        steps: int | None,
        job: str | None = None,
        steps_done: int = 0,
        held_out: dict[str, str] | None = None,
    ) -> str:
        """Write run.json for a run that is starting or resuming, and return the run's identity.

        The identity is a random id, which resuming keeps and restarting replaces. `defaulted` holds the values that
        the user left to the defaults. `job` is the SLURM job's id, which stays the same when the job is requeued.
        `held_out` holds digests of the held-out data, by which `shardfit runs` tells which runs can be compared.
        """
        before = self.record() or {}
        identity = (steps_done and before.get("identity")) or uuid.uuid4().hex
        model_step = before.get("model_step")
        record = {
            "version": FORMAT_VERSION,
            "settings": settings,
            "defaulted": defaulted,
            "steps": steps,
            "finished": False,
            "job": job,
            "identity": identity,
            # The training step at which the weights in the run's model/ folder were saved. It is None if that folder
            # does not exist, or if training is now restarting, or is resuming from an earlier step.
            "model_step": model_step if model_step and model_step <= steps_done and self.model.is_dir() else None,
        }
        # The "variant" is the list of overrides that distinguishes this run from the other runs of a sweep. A SLURM job
        # loads its recipe from a saved file, which omits that list. In that case, keep the list that `shardfit submit`
        # already wrote to run.json.
        is_same_run = steps_done or before.get("settings") == settings
        variant = list(recipe.variant) or (before.get("variant") if is_same_run else None)
        optional = {"variant": variant, "ending": _ending(recipe), "held_out": held_out}
        optional["scoring"] = Scoring.of(recipe).model_dump(exclude_defaults=True)
        optional["keeps_base_tokenizer"] = steps_done and before.get("keeps_base_tokenizer")
        self.write_json("run.json", record | {name: value for name, value in optional.items() if value})
        return str(identity)

    def rewind(self, step: int, recipe_yaml: str, plan: dict[str, Any]) -> None:
        """Prepare the folder for training to continue from `step`.

        Delete samples.json, and the metrics and replies of later steps. Write recipe.yaml and plan.json. Leave model/
        as it is.
        """
        self.checkpoints.clear_up()
        self._delete_drafts()
        self.replies.rewind(step)
        if self._has_own_samples():
            self.samples.unlink()
        if not step:
            self.metrics.unlink(missing_ok=True)
            (self.path / "audit.json").unlink(missing_ok=True)
        elif self.metrics.exists():
            os.truncate(self.metrics, self._metrics_bytes(step))
        replace_file(self.path / "recipe.yaml", recipe_yaml)
        self.write_json("plan.json", plan)

    def _delete_drafts(self) -> None:
        """Delete the temporary files of atomic writes that a killed process left behind."""
        for name in _DRAFTED_FILES:
            delete_drafts(self.path / name)
        delete_drafts(self.reference / "*.npz")
        shutil.rmtree(self.served, ignore_errors=True)
        # start/result/ holds the files that accompany the weights and never change in training, such as the tokenizer.
        # The whole folder is copied into each checkpoint and into model/, so a leftover temporary file would be too.
        delete_drafts(self.start.result / ResultRecord.FILE)

    def _metrics_bytes(self, step: int) -> int:
        """Return the length in bytes of the lines of metrics.jsonl up to `step`. A truncated last line is left out."""
        kept = 0
        with self.metrics.open("rb") as file:
            for line in file:
                try:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                except (ValueError, KeyError, TypeError):
                    continue
                kept = file.tell()
        return kept

    @contextmanager
    def new_start(self) -> Iterator[Start]:
        """Yield an empty folder for the snapshot of the run's starting files, such as its tokenizer and chat template.

        The folder replaces start/ if the block raises no error.
        """
        old = self.path / ".start.old"
        shutil.rmtree(old, ignore_errors=True)
        with drafted_folder(self.start.path, make_way=lambda: self.start.path.rename(old)) as draft:
            yield Start(draft)
        shutil.rmtree(old, ignore_errors=True)

    @contextmanager
    def new_model(self) -> Iterator[Path]:
        """Yield an empty folder, which becomes model/ if the block raises no error.

        An existing model/ is kept, under a name such as model-step-100/.
        """
        with drafted_folder(self.model, make_way=self._keep_earlier_model) as draft:
            yield draft

    def _keep_earlier_model(self) -> None:
        step = (self.record() or {}).get("model_step")
        with suppress(BadInput):
            if earlier := read_result_record(self.model):
                step = earlier.step
        kept = self.model.rename(place_for_result(self.path, step))
        log.info("The earlier result is now %s.", kept)

    def finish(self, result_step: int, stop_cause: str | None = None) -> None:
        """Record in run.json that the run has finished, and that model/ holds the weights of step `result_step`.

        If `stop_cause` is given, record the run as stopped for that reason, instead of as finished.
        """
        end = {"stopped": stop_cause} if stop_cause else {"finished": True}
        self._amend(end | {"result_step": result_step, "model_step": result_step})

    @contextmanager
    def recording_an_early_end(self) -> Iterator[None]:
        """If the block raises `Stopped` or another exception, record the cause in run.json and re-raise the exception.

        Nothing is recorded if the process is killed.
        """
        identity = (self.record() or {}).get("identity")
        try:
            yield
        except Exception as error:
            end = {"stopped": error.cause} if isinstance(error, Stopped) else {"failed": first_line(error)}
            # This write may fail too, for example on a full disk. That must not hide the original error.
            with suppress(OSError, BadInput):
                if (self.record() or {}).get("identity") == identity:
                    self._amend(end)
            raise

    def _amend(self, fields: dict[str, Any]) -> None:
        self.write_json("run.json", (self.record() or {}) | fields)

    def write_json(self, name: str, content: Any) -> None:
        replace_json(self.path / name, content)

    def add_metrics(self, line: dict[str, Any], is_durable: bool = False) -> None:
        """Append a line to metrics.jsonl, and with `is_durable` sync the file to disk."""
        with self.metrics.open("a") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")
        if is_durable:
            sync(self.metrics)


def _name(recipe_name: str, digest: str, array_task: str | None) -> str:
    return "-".join(filter(None, [recipe_name, digest, array_task]))
