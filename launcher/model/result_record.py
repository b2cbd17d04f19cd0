"""shardfit.json: what a result was trained from and with. A result's folder has one, and so does each checkpoint."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from launcher.errors import BadInput
from launcher.utils.places import RESULT_RECORD

VERSION = 2
# Those of a run's settings that say how its result is to be asked, judged and trained further.
KEPT_SETTINGS = (
    "model.rope_scaling",
    "model.dropout",
    "data.max_length",
    "data.system_prompt",
    "data.template_args",
    "data.date",
    "data.train_on",
    "train.seed",
)


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True)


class Base(_Part):
    """A whole model on the Hub or in a folder. `digest` is `digests.base_digest`, and None where that is not known."""

    name: str
    revision: str | None = None
    digest: str | None = None
    # The `license` keys of its model card.
    licence: dict[str, Any] = {}

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def is_on_the_hub(self) -> bool:
        """A push cuts a local base's path to its last name, which must not pass for the Hub's model of that name."""
        return not self.is_local and bool(self.revision or not self.digest)


class ResultRecord(_Part):
    FILE: ClassVar[str] = RESULT_RECORD

    version: int = VERSION
    base: Base
    # `KEPT_SETTINGS`, and all keys of `method` and `objective` that name no file. `method.name` gives the quantization.
    settings: dict[str, Any] = {}
    precision: Literal["bf16", "fp16", "fp32", "bf16-pure"] | None = None
    # The number of embeddings, if added tokens made it grow.
    vocabulary: int | None = None
    stop_tokens: list[int] = []
    # The texts of those at which the base does not stop.
    added_stops: list[str] = []
    # The ids of the start, end and padding tokens, where they are not the base's.
    token_ids: dict[str, int] = {}
    # Whether the chat template is another than the base's.
    changes_template: bool = False
    has_conversations: bool = False
    # The `digests.adapter_digest` of the adapter that the run began from.
    starting_adapter: str | None = None
    # That adapter's name, if it is on the Hub.
    starting_adapter_name: str | None = None
    # The name on the Hub, or the digest, of an `objective.reference`.
    reference: str | None = None
    # The identity of the run that made it.
    run: str | None = None
    step: int | None = None
    steps: int | None = None
    # The size of each file that was written with it. Any other file in its folder is the user's.
    files: dict[str, int] = {}
    # How the SHA-256 begins of each of those that holds no weights, so that an edit shows.
    digests: dict[str, str] = {}

    def with_base_at(self, name: str, revision: str | None) -> "ResultRecord":
        return self.model_copy(update={"base": self.base.model_copy(update={"name": name, "revision": revision})})

    def write(self, folder: Path) -> None:
        (folder / self.FILE).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


def read_result_record(folder: Path) -> ResultRecord | None:
    """Read a folder's record, or return None if it has none."""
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
