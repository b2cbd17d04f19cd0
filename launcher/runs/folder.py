"""The folder that holds one run."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.disk import recover_folder, replace_file, replace_json, sync
from launcher.errors import BadInput, Stopped, first_line
from launcher.places import runs_folder
from launcher.recipe.schema import Recipe
from launcher.runs.checkpoints.store import CheckpointStore
from launcher.runs.record import FORMAT_VERSION, read_record


def check_same_settings(place: Path, before: dict[str, Any], now: dict[str, Any], advice: str) -> None:
    def shown(settings: dict[str, Any], key: str) -> str:
        return repr(settings[key]) if key in settings else "the default"

    changed = [key for key in sorted(before | now) if (key in before, before.get(key)) != (key in now, now.get(key))]
    if changed:
        differences = [f"{key}: {shown(before, key)} there, {shown(now, key)} now" for key in changed]
        raise BadInput("\n  ".join([f"{place} holds a run with other settings.", *differences, advice]))


def _ending(recipe: Recipe) -> dict[str, Any]:
    """List the settings that change no step, and do change where a run ends or what it leaves."""
    settings = {"patience": recipe.train.patience, "keeps_best": recipe.keeps_best, "prompts": recipe.output.prompts}
    return {name: value for name, value in settings.items() if value}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, recipe: Recipe, settings: dict[str, Any], array_task: str | None = None) -> "RunFolder":
        """Name a recipe's folder. `settings` is all that decides the result, which an array's tasks may share."""
        if recipe.output.dir != "auto":
            return cls(Path(recipe.output.dir))
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
        return cls(runs_folder() / f"{recipe.name}-{digest}{f'-{array_task}' if array_task else ''}")

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.path)

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples(self) -> Path:
        return self.path / "samples.json"

    def record(self) -> dict[str, Any] | None:
        return read_record(self.path)

    def is_finished(self, settings: dict[str, Any], steps: int | None, recipe: Recipe) -> bool:
        """Say whether this very run is done. A folder that holds another run is an error."""
        record = self.record()
        if record is None:
            return False
        advice = "Choose another output.dir, or add --restart to replace that run."
        check_same_settings(self.path, record["settings"], settings, advice)
        is_same = record["steps"] == steps and record.get("ending", {}) == _ending(recipe)
        has_samples = self.samples.exists() or not recipe.output.prompts
        return record["finished"] and is_same and has_samples and self.model.is_dir()

    def claim(
        self,
        recipe: Recipe,
        settings: dict[str, Any],
        steps: int | None,
        defaults: int,
        job: str | None = None,
        is_resumed: bool = False,
    ) -> str:
        """Record a run here, and return its identity. `job` is the scheduler's name for it, which requeueing keeps."""
        before = self.record() or {}
        identity = (is_resumed and before.get("identity")) or uuid.uuid4().hex
        record = {"version": FORMAT_VERSION, "settings": settings, "steps": steps, "finished": False, "job": job}
        # A submitted job knows nothing of its sweep.
        variant = list(recipe.variant) or (before.get("variant") if before.get("settings") == settings else None)
        optional = {name: value for name, value in (("variant", variant), ("ending", _ending(recipe))) if value}
        self.write_json("run.json", record | {"identity": identity, "defaults": defaults} | optional)
        return str(identity)

    def rewind(self, step: int, recipe_yaml: str, plan: dict[str, Any]) -> None:
        """Drop what came after the checkpoint of `step`. An earlier model/ stays until the new one replaces it."""
        self.checkpoints.clear_up()
        recover_folder(self.model)
        self.samples.unlink(missing_ok=True)
        if not step:
            self.metrics.unlink(missing_ok=True)
            (self.path / "audit.json").unlink(missing_ok=True)
        elif self.metrics.exists():
            os.truncate(self.metrics, self._metrics_bytes(step))
        replace_file(self.path / "recipe.yaml", recipe_yaml)
        self.write_json("plan.json", plan)

    def _metrics_bytes(self, step: int) -> int:
        """Measure the metrics' lines up to `step`. The last line may have been cut off."""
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

    def finish(self, result_step: int, stop_cause: str | None = None) -> None:
        """Record which step `model/` holds. A run that was asked to stop is not finished, and can go on."""
        end = {"stopped": stop_cause} if stop_cause else {"finished": True}
        self._amend(end | {"result_step": result_step})

    @contextmanager
    def recording_an_early_end(self) -> Iterator[None]:
        """Record why the block was stopped or failed. A run that is killed leaves neither."""
        identity = (self.record() or {}).get("identity")
        try:
            yield
        except Exception as error:
            is_stop = isinstance(error, Stopped)
            with suppress(OSError, BadInput):  # A full disk may be the very cause.
                if (self.record() or {}).get("identity") == identity:
                    self._amend({"stopped": getattr(error, "cause", "")} if is_stop else {"failed": first_line(error)})
            raise

    def _amend(self, fields: dict[str, Any]) -> None:
        self.write_json("run.json", (self.record() or {}) | fields)

    def write_json(self, name: str, content: Any) -> None:
        replace_json(self.path / name, content)

    def add_metrics(self, line: dict[str, Any], is_durable: bool = False) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")
        if is_durable:
            sync(self.metrics)
