"""Reading and writing shardfit.json, which records a trained model's base model and training settings.

Every exported model or adapter, and every checkpoint, has this file.
"""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from launcher.errors import BadInput
from launcher.utils.places import RESULT_RECORD

VERSION = 2
# The recipe settings to record in shardfit.json, because generation, evaluation and continued training need them.
KEPT_SETTINGS = (
    "model.rope_scaling",
    "model.dropout",
    "data.max_length",
    "data.system_prompt",
    "data.template_args",
    "data.date",
    "data.train_on",
    "train.seed",
    "train.max_new_tokens",
)
# The keys of the recipe's `objective` section that are not recorded, since they hold a path, an address or a layout.
_PATHS = ("reference", "teacher", "teacher_strategy", "store", "reward", "server")


def is_recorded(key: str) -> bool:
    """Return whether shardfit writes the recipe key `key` to shardfit.json."""
    is_of_a_group = key.startswith(("method.", "objective.")) and key.split(".")[1] not in _PATHS
    return key in KEPT_SETTINGS or is_of_a_group


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True)


class Base(_Part):
    """Identifies the base model, on the Hub or in a local folder.

    `digest` is the model's fingerprint, as computed by `digests.base_digest`, or None if it is unknown.
    """

    name: str
    revision: str | None = None
    digest: str | None = None
    # The `license` keys of the base model's model card.
    licence: dict[str, Any] = {}

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def is_on_the_hub(self) -> bool:
        """Whether `name` is the name of a model on the Hub.

        A local base model usually has an absolute path as its name. But when a trained model is pushed to the Hub, that
        path is shortened, for example from `/models/llama` to `llama`. Such a base model is still recognizable as
        local, because it has a `digest` but no `revision`.
        """
        return not self.is_local and bool(self.revision or not self.digest)


class ImageRecord(_Part):
    """How images are prepared for a model that was trained on them, by this run or by one that it continues."""

    # The most tokens per image (`data.image_tokens`), as written into the saved processor config. None if that config
    # still has the base model's limit.
    tokens: int | None = None
    # The library that resized this run's images: "pil" or "torchvision". None if this run's data had no images.
    backend: str | None = None
    # The base model's original values of the processor settings that `data.image_tokens` changed. A later run with
    # another `data.image_tokens` starts from these values, so that it can raise the limit as well as lower it.
    base_settings: dict[str, Any] = {}


class ResultRecord(_Part):
    """The contents of shardfit.json."""

    FILE: ClassVar[str] = RESULT_RECORD

    version: int = VERSION
    base: Base
    # The recipe's settings, by key: those listed in `KEPT_SETTINGS`, and all `method.*` and `objective.*` settings
    # except file paths. The quantization is not recorded, because it follows from `method.name`.
    settings: dict[str, Any] = {}
    precision: Literal["bf16", "fp16", "fp32", "bf16-pure"] | None = None
    # The number of embedding rows, if added tokens enlarged the vocabulary.
    vocabulary: int | None = None
    stop_tokens: list[int] = []
    # The tokens that end generation for the trained model but not for the base model, as text, such as `<|im_end|>`.
    added_stops: list[str] = []
    # The ids of the BOS, EOS and padding tokens, where they differ from the base model's.
    token_ids: dict[str, int] = {}
    # Whether the chat template differs from the base model's.
    changes_template: bool = False
    has_conversations: bool = False
    # None if the model was trained on text alone.
    images: ImageRecord | None = None
    # The fingerprint of the adapter that the run began from, as computed by `digests.adapter_digest`.
    starting_adapter: str | None = None
    # The Hub name of the adapter that the run began from, if that adapter is on the Hub.
    starting_adapter_name: str | None = None
    # Identifies the model given as `objective.reference`: its Hub name, or its digest if it is not on the Hub.
    reference: str | None = None
    # Identifies the model given as `objective.teacher`: `org/name@commit`, or its digest if it is not on the Hub.
    teacher: str | None = None
    # The identifier of the training run that produced this model.
    run: str | None = None
    step: int | None = None
    steps: int | None = None
    # The size in bytes of each file that shardfit wrote to this folder, by name. Any other file there is the user's.
    files: dict[str, int] = {}
    # A truncated SHA-256 hash of each file in `files`, except the weight files. The hashes are used to detect whether
    # the user has since edited a file.
    digests: dict[str, str] = {}

    def with_base_at(self, name: str, revision: str | None) -> "ResultRecord":
        return self.model_copy(update={"base": self.base.model_copy(update={"name": name, "revision": revision})})

    def write(self, folder: Path) -> None:
        (folder / self.FILE).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


def read_result_record(folder: Path) -> ResultRecord | None:
    """Read a folder's shardfit.json, or return None if it has none."""
    file = folder / ResultRecord.FILE
    try:
        record = ResultRecord.model_validate_json(file.read_bytes().decode("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}.") from None
    except (ValidationError, UnicodeError):
        raise BadInput(f"{file} is damaged. Copy it again, or export the run again.") from None
    if record.version > VERSION:
        raise BadInput(f"{file} has version {record.version}; this shardfit reads up to {VERSION}. Upgrade it.")
    return record
