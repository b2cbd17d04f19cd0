"""Finding and downloading the files of a model or an adapter, in a local folder or a repository on the Hub."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from launcher.errors import BadInput, ShardfitError, first_line
from launcher.model.result_record import ResultRecord, read_result_record
from launcher.utils.model_files import ADAPTER_CONFIG, CONFIG, TOKENIZER_MARKS

log = logging.getLogger(__name__)

# The files for which the Hub has answered 404 in this process.
_absent: set[tuple["Repository", str]] = set()


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status behind a huggingface_hub error, or None if no server answered."""
    return getattr(getattr(error, "response", None), "status_code", None)


@dataclass(frozen=True)
class Repository:
    """A local folder, if `name` is an absolute path, or else a repository on the Hub."""

    # The recipe key that named this repository, such as `model.name`, for error messages.
    key: str = field(compare=False)
    name: str
    revision: str | None = None
    # Whether to use only the local cache, because the Hub is unreachable or denies access.
    is_offline: bool = False
    # Whether the Hub has denied this user access.
    is_denied: bool = False

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def uses_only_the_cache(self) -> bool:
        return self.is_offline or hub.constants.HF_HUB_OFFLINE

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Turn any error raised inside the block into a `BadInput` that says why `what` could not be read."""
        try:
            yield
        except ShardfitError:
            raise
        except hub_errors.HFValidationError:
            raise BadInput(f"{self.key}={self.name} is neither a folder nor a hub name such as org/model.") from None
        except hub_errors.GatedRepoError:
            raise BadInput(self._no_access()) from None
        except hub_errors.RevisionNotFoundError:
            raise BadInput(f"{self.name} has no revision {self.revision}. Check model.revision.") from None
        except hub_errors.RepositoryNotFoundError:
            private = "" if hub.get_token() else " If it is private, run `hf auth login`."
            raise BadInput(
                f"{self.key}={self.name} is neither a folder nor a name on the hub. Check its spelling.{private}"
            ) from None
        except hub_errors.LocalEntryNotFoundError:
            if self.is_denied:
                raise BadInput(f"{what} is not in the cache. {self._no_access()}") from None
            raise BadInput(
                f"the hub cannot be reached, and {what} of {self.name} is not in the cache. Check the "
                "network and HF_HUB_OFFLINE, or name a local folder."
            ) from None
        except Exception as error:  # The libraries raise many exception types for a file that they cannot parse.
            if "trust_remote_code" in str(error):
                message = f"{self.name} runs code of its own. If you trust it, add --trust-remote-code."
                raise BadInput(message) from None
            raise BadInput(
                f"cannot read the {what} of {self.key}={self.name}: {first_line(error.__cause__ or error)}"
            ) from None

    def _no_access(self) -> str:
        accept = f"Accept its licence at https://huggingface.co/{self.name}"
        if hub.get_token() is None:
            return f"{self.name} is gated, and no token is set. {accept}, then run `hf auth login` or set HF_TOKEN."
        return f"{self.name} is gated, and your token's account has no access. {accept}."

    def find(self, filename: str, must_know: bool = False) -> Path | None:
        """Return a file's local path, downloading the file if necessary. Return None if the repository lacks the file.

        When offline, we may not know whether an uncached file exists. The result is then None, or an error if
        `must_know`.
        """
        if self.is_local:
            path = Path(self.name) / filename
            return path if path.is_file() else None
        with self.reading(filename):
            if self._is_known_to_lack(filename):
                return None
            try:
                return Path(
                    hub.hf_hub_download(self.name, filename, revision=self.revision, local_files_only=self.is_offline)
                )
            except hub_errors.EntryNotFoundError as error:
                # huggingface_hub raises LocalEntryNotFoundError both when the Hub is down and when a mirror answers
                # 404. Only the 404 means that the file does not exist, so check the HTTP status too.
                is_local_kind = isinstance(error, hub_errors.LocalEntryNotFoundError)
                if not is_local_kind or _status(error.__cause__) == 404:
                    _absent.add((self, filename))
                elif must_know or not self.uses_only_the_cache:
                    raise
                return None

    def _is_known_to_lack(self, filename: str) -> bool:
        """Return whether the Hub has already answered 404 for this file at the commit `self.revision`.

        The 404 may have been recorded by this process, or by any process in huggingface_hub's disk cache.
        """
        if not re.fullmatch("[0-9a-f]{40}", self.revision or ""):
            return False
        cached = hub.try_to_load_from_cache(self.name, filename, revision=self.revision)
        return (self, filename) in _absent or not (cached is None or isinstance(cached, str))

    def top_files(self) -> list[str]:
        """List the files in the repository's top folder. Offline, list only the cached files.

        The repository must already be fixed to one commit, by `pinned`.
        """
        if self.is_local:
            folder = Path(self.name)
        elif self.uses_only_the_cache:
            folder = (self.find(ADAPTER_CONFIG) or self.require(CONFIG)).parent
        else:
            with self.reading("list of files"):
                entries = hub.list_repo_tree(self.name, revision=self.revision)
                return sorted(entry.path for entry in entries if isinstance(entry, hub.hf_api.RepoFile))
        return sorted(file.name for file in folder.iterdir() if file.is_file())

    def require(self, filename: str) -> Path:
        path = self.find(filename, must_know=True)
        if path is None:
            is_adapter = filename == CONFIG and self.find(ADAPTER_CONFIG)
            advice = " It is an adapter, so give it as model.adapter." if is_adapter else ""
            raise BadInput(f"{self.key}={self.name} has no {filename}.{advice}")
        return path

    def record(self) -> ResultRecord | None:
        """Read the repository's shardfit.json, or return None if it has none."""
        file = self.find(ResultRecord.FILE)
        return read_result_record(file.parent) if file else None

    def has_tokenizer(self) -> bool:
        return any(map(self.find, TOKENIZER_MARKS))

    def pinned(self, filename: str) -> "Repository":
        """Return a copy of this repository whose `revision` is the hash of the commit that `filename` comes from."""
        repository = self if self.is_local else self._or_its_cache(filename)
        path = repository.require(filename)
        return replace(repository, revision=None if self.is_local else path.parent.name)

    def holds_an_adapter(self) -> bool:
        """Return whether the repository holds an adapter: it has adapter_config.json, and no config.json."""
        return not self.find(CONFIG) and bool(self.find(ADAPTER_CONFIG))

    def _or_its_cache(self, filename: str) -> "Repository":
        """Return an offline copy of this repository if `filename` is cached and the Hub is down or denies access.

        Otherwise return `self`. The offline copy reads only the local cache. We test the connection ourselves, because
        huggingface_hub would retry for minutes before falling back on the cache.
        """
        with self.reading(filename):
            is_cached = isinstance(hub.try_to_load_from_cache(self.name, filename, revision=self.revision), str)
        if not is_cached or hub.constants.HF_HUB_OFFLINE:
            return self
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(self.name, filename, revision=self.revision))
        except Exception as error:
            # Catch everything, because the exception types depend on which HTTP client huggingface_hub uses.
            status = _status(error)
            if status in (None, 401, 403):
                reason = "denies access" if status else "cannot be reached"
                log.info("The hub %s, so %s comes from the cache.", reason, self.name)
                return replace(self, is_offline=True, is_denied=bool(status))
        return self


def adapter_repository(name: str) -> Repository:
    """Open an adapter's folder, or `org/name[@revision]` on the Hub."""
    key = "model.adapter"
    if Path(name).is_absolute():
        return Repository(key, name).pinned(ADAPTER_CONFIG)
    name, _, revision = name.partition("@")
    return Repository(key, name, revision or None).pinned(ADAPTER_CONFIG)
