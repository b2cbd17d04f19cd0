"""The manifest, checkpoint.json, which holds everything in a checkpoint except the tensors."""

import json
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError

from launcher.errors import BadInput, first_line
from launcher.parallel.plans import Choice, Precision, with_field_names, with_stored_names
from launcher.recipe.scoring import Scoring
from launcher.runs.best_step import best_step
from launcher.runs.upgrade import upgraded_manifest, with_added_keys

FORMAT_VERSION = 2
NAME = "checkpoint.json"
MAX_BYTES = 2**26


class Damaged(BadInput):
    """A checkpoint is incomplete or corrupt.

    The message is only the reason, such as "checkpoint.json is missing". Callers print it after "<path> cannot be used,
    because".
    """


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class FileEntry(_Part):
    """The size and the checksum of one rank's tensor file."""

    bytes: int
    crc32: int


class DataPlace(_Part):
    """The position in the training data at which to resume: the next step's epoch and batch, both counted from 0."""

    epoch: int
    batch: int
    # The digest of the tokenized data.
    tokens: str
    has_conversations: bool
    # Whether an earlier release of shardfit tokenized the data. If so, tokenizing the same data today may give a digest
    # that differs from `tokens`, and that is not an error.
    may_be_outdated: bool = False


def _read_choice(value: Any) -> Any:
    return with_field_names(value) if isinstance(value, dict) else value


def _stored_choice(choice: Choice) -> dict[str, Any]:
    return with_stored_names(asdict(choice))


class Manifest(_Part):
    """The content of checkpoint.json. It holds no RNG state, because every step seeds the generators afresh."""

    version: int = FORMAT_VERSION
    step: Annotated[int, Field(ge=1)]
    # `steps` is the total number of steps in the learning rate schedule. `learning_rate` is the rate at the saved step.
    steps: int
    learning_rate: float
    loss_scale: Annotated[float, Field(gt=0)]
    steps_at_loss_scale: int
    data: DataPlace
    precision: Precision
    choice: Annotated[Choice, BeforeValidator(_read_choice), PlainSerializer(_stored_choice)]
    settings: dict[str, Any]
    # The loss of the first training step. The final loss is compared with this value to detect divergence.
    first_loss: float | None = None
    # The evaluation loss of each step evaluated so far.
    evaluations: dict[int, float] = {}
    # Each task metric's mean, by the metric's name and then by step. `scoring` says how they were measured.
    scores: dict[str, dict[int, float | None]] = {}
    scoring: Scoring = Scoring()
    # The step whose checkpoint is kept because it is the best by `train.best_by`.
    best: int | None = None
    # The unsharded shape of each trainable parameter.
    shapes: dict[str, tuple[int, ...]]
    files: Annotated[dict[Annotated[str, Field(pattern=r"^rank\d+\.safetensors$")], FileEntry], Field(min_length=1)]

    def best_by(self, metric: str | None, among: Collection[int] | None = None) -> int | None:
        """Return the best evaluated step by a task metric, or by the evaluation loss if `metric` is None."""
        return best_step(self.evaluations, self.scores.get(metric, {}) if metric else None, among)


def read_manifest(folder: Path) -> Manifest:
    """Read and validate a checkpoint's manifest, upgrading an older format. Raises `Damaged`."""
    file = folder / NAME
    try:
        if file.stat().st_size > MAX_BYTES:
            raise Damaged(f"{NAME} is larger than the limit of {MAX_BYTES // 2**20} MiB")
        content = json.loads(file.read_bytes())
        if content["version"] > FORMAT_VERSION:
            raise BadInput(
                f"{file} has version {content['version']}; this shardfit reads up to {FORMAT_VERSION}. Upgrade it."
            )
        upgraded = upgraded_manifest(content, folder) if content["version"] == 1 else with_added_keys(content)
        return Manifest.model_validate(upgraded)
    except FileNotFoundError:
        raise Damaged(f"{NAME} is missing") from None
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}.") from None
    except ValidationError as error:
        raise Damaged(f"{NAME} has no valid {'.'.join(map(str, error.errors()[0]['loc']))}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{NAME} cannot be read ({first_line(error)})") from None
