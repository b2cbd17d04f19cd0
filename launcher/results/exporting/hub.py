"""Publishing an exported folder on the Hub, in one commit."""

import json
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from launcher.errors import BadInput, RunFailed, ShardfitError
from launcher.model.result_record import ResultRecord
from launcher.results.exporting.model_card import is_our_card
from launcher.utils.model_files import (
    ADAPTER_CONFIG,
    BASE_CONFIG,
    CONFIG,
    LICENCE_FILE,
    MODEL_CARD,
    NAMED_TEMPLATES,
    PROCESSOR_FILE,
    TOKENIZER_CONFIG,
    TOKENIZER_FILE,
    WEIGHTS_OR_CONFIG,
)

log = logging.getLogger(__name__)

# Patterns for the file names that loaders read as part of a model. If the Hub repository already has such a file and
# the new model does not, the push deletes the file. Nothing of an earlier model then remains.
_OF_A_MODEL = (WEIGHTS_OR_CONFIG, TOKENIZER_FILE, PROCESSOR_FILE, re.compile(rf"{NAMED_TEMPLATES}/.*\.jinja"))


@dataclass(frozen=True)
class PushTarget:
    """The Hub repository that an export is pushed to, and whether the user passed --public and --replace."""

    name: str
    is_public: bool
    may_replace: bool

    @classmethod
    def checked(cls, name: str, is_public: bool, may_replace: bool) -> "PushTarget":
        """Check that a push can succeed, before anything is exported, and return the target.

        The repository's name must be valid, the user must be logged in, and the repository's visibility must match
        `is_public`.
        """
        if hub.get_token() is None:
            raise BadInput("--push needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        with _talking(BadInput, f"cannot push to {name}"):
            api = hub.HfApi()
            user = api.whoami()["name"]
            name = name if "/" in name else f"{user}/{name}"
            hub.utils.validate_repo_id(name)
            is_private = api.repo_info(name).private if api.repo_exists(name) else not is_public
        if not (is_private or is_public):
            raise BadInput(f"{name} is public. To publish there, add --public; or name a private repository.")
        if is_private and is_public:
            raise BadInput(f"{name} is private, and --public changes no repository. Leave that out, or name a new one.")
        return cls(name, is_public, may_replace)

    def check_nothing_is_lost(self, inputs: dict[str, str | None]) -> None:
        """Raise `BadInput` if pushing to this repository would overwrite a model that must be kept.

        A model that the run used as an input is never overwritten. Any other model is overwritten only with --replace.
        `inputs` maps each input's role, such as "base", to that model's name.
        """
        for role, name in inputs.items():
            if name and name.partition("@")[0].lower() == self.name.lower():
                raise BadInput(f"{self.name} is this run's {role}, which a push never replaces. Name another.")
        with _talking(BadInput, f"cannot push to {self.name}"):
            api = hub.HfApi()
            self._check_may_replace(api.list_repo_files(self.name) if api.repo_exists(self.name) else [])

    def _check_may_replace(self, files: list[str]) -> None:
        if not self.may_replace and any(map(_is_of_a_model, files)):
            raise BadInput(f"{self.name} holds a model. To replace it, add --replace; or name a new repository.")

    def push(self, files: dict[str, Path], message: str) -> str:
        """Upload a model's files to the Hub repository, replacing any model there, and return the repository's URL.

        `files` maps each file's name in the repository to its local path.
        """
        with _talking(RunFailed, f"the push to {self.name} did not go through"):
            api = hub.HfApi()
            url = api.create_repo(self.name, private=not self.is_public, exist_ok=True)
            existing = api.list_repo_files(self.name)
            self._check_may_replace(existing)
            if kept := [name for name in existing if name in files and not self._may_overwrite(name)]:
                log.info("%s keeps its own %s.", self.name, " and ".join(kept))
                files = {name: file for name, file in files.items() if name not in kept}
            stale = [name for name in existing if name not in files and _is_of_a_model(name)]
            changes = [hub.CommitOperationAdd(name, _content(name, file)) for name, file in files.items()]
            api.create_commit(self.name, [*changes, *map(hub.CommitOperationDelete, stale)], commit_message=message)
        log.info("Pushed to %s, which is %s.", url, "public" if self.is_public else "private")
        return str(url)

    def _may_overwrite(self, name: str) -> bool:
        if name == MODEL_CARD:
            return self._has_our_card()
        return self.may_replace and not LICENCE_FILE.fullmatch(name)

    def _has_our_card(self) -> bool:
        with tempfile.TemporaryDirectory() as scratch, suppress(hub.errors.HfHubHTTPError):
            return is_our_card(Path(hub.hf_hub_download(self.name, MODEL_CARD, cache_dir=scratch)).read_bytes())
        return False


def _is_of_a_model(name: str) -> bool:
    return any(kind.fullmatch(name) for kind in _OF_A_MODEL)


def _content(name: str, file: Path) -> Path | bytes:
    """Return what to upload for a file: its path, or its edited content if it is a config that mentions local paths.

    Each such local path is shortened to its last component, so that the user's folder names are not published.
    """
    if name not in (ADAPTER_CONFIG, CONFIG, BASE_CONFIG, ResultRecord.FILE, TOKENIZER_CONFIG):
        return file
    content = json.loads(file.read_bytes())
    if name == ADAPTER_CONFIG:
        base = Path(content["base_model_name_or_path"])
        if base.is_absolute():
            log.warning(
                "the adapter's base is the local model %s, which others need too. Or push with --merge.", base.name
            )
    shortened = _without_paths(content)
    return file if shortened == content else json.dumps(shortened, indent=2).encode()


def _without_paths(content: Any) -> Any:
    if not isinstance(content, dict):
        return content
    shortened = {}
    for key, value in content.items():
        is_path = isinstance(value, str) and value.startswith("/") and re.fullmatch(r"name|.*_or_path|.*_file", key)
        shortened[key] = Path(value).name if is_path else _without_paths(value)
    return shortened


@contextmanager
def _talking(kind: type[ShardfitError], problem: str) -> Iterator[None]:
    """Re-raise any Hub error inside the block as the exception class `kind`, with `problem` prefixed to its message."""
    try:
        yield
    except ShardfitError:
        raise
    except Exception as error:
        # Catch everything, since the exception types depend on which HTTP client huggingface_hub uses.
        is_denied = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        advice = " Check that your token may write there, with `hf auth whoami`." if is_denied else ""
        reason = getattr(error, "server_message", None) or " ".join(str(error).split())[:300]
        raise kind(f"{problem}: {reason.rstrip('.')}.{advice}") from None
