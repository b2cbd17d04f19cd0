"""Where a model's files are: a folder, or one commit of a hub repository."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from launcher.data.chat.system_prompt import without_system_prompt
from launcher.errors import BadInput, ShardfitError, did_you_mean, first_line
from launcher.model.result_record import ResultRecord, read_result_record
from launcher.model.weights.files import TensorFiles
from launcher.recipe.files import read_mapping
from launcher.utils.decoding import text_encoding
from launcher.utils.model_files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, TOKENIZER_MARKS, WEIGHT_FILES
from launcher.utils.places import bundled_folder, named_templates

log = logging.getLogger(__name__)

# transformers takes an error of the Hub for the absence of these, so they are fetched before it looks.
_OPTIONAL_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
)


_absent: set[tuple["Repository", str]] = set()


def _status(error: BaseException | None) -> int | None:
    """Give the HTTP status of an error of the Hub's library, if a server answered."""
    return getattr(getattr(error, "response", None), "status_code", None)


class NoTokenizer(BadInput):
    pass


@dataclass(frozen=True)
class Repository:
    """A folder or a hub repository. `key` is the recipe key that named it."""

    key: str = field(compare=False)
    name: str
    revision: str | None = None
    is_offline: bool = False
    # Whether that is because the hub denies this user access.
    is_denied: bool = False

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def uses_only_the_cache(self) -> bool:
        return self.is_offline or hub.constants.HF_HUB_OFFLINE

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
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
        except Exception as error:  # The libraries raise many kinds for a file that they cannot use.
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
        """Find a file, downloading it if need be. Returns None if the Hub says 404 or, offline, it is not cached."""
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
                # The library raises the local kind for an outage too, and for a mirror's plain 404.
                is_local_kind = isinstance(error, hub_errors.LocalEntryNotFoundError)
                if not is_local_kind or _status(error.__cause__) == 404:
                    _absent.add((self, filename))
                elif must_know or not self.uses_only_the_cache:
                    raise
                return None

    def _is_known_to_lack(self, filename: str) -> bool:
        """Say whether the Hub has already answered 404 for this commit, to this process or to an earlier one."""
        if not re.fullmatch("[0-9a-f]{40}", self.revision or ""):
            return False
        cached = hub.try_to_load_from_cache(self.name, filename, revision=self.revision)
        return (self, filename) in _absent or not (cached is None or isinstance(cached, str))

    def top_files(self) -> list[str]:
        """Name the files at the top of a pinned repository. Offline, those in the cache."""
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
        """Read what shardfit recorded here, if this is a result."""
        file = self.find(ResultRecord.FILE)
        return read_result_record(file.parent) if file else None

    def has_tokenizer(self) -> bool:
        return any(map(self.find, TOKENIZER_MARKS))

    def pinned(self, filename: str) -> "Repository":
        """Return this repository fixed to the commit that `filename` comes from."""
        repository = self if self.is_local else self._or_its_cache(filename)
        path = repository.require(filename)
        return replace(repository, revision=None if self.is_local else path.parent.name)

    def _or_its_cache(self, filename: str) -> "Repository":
        """Use the cache alone if the hub will give nothing. With no network, its library would retry for minutes."""
        with self.reading(filename):
            is_cached = isinstance(hub.try_to_load_from_cache(self.name, filename, revision=self.revision), str)
        if not is_cached or hub.constants.HF_HUB_OFFLINE:
            return self
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(self.name, filename, revision=self.revision))
        except Exception as error:  # The kinds depend on the library's HTTP client. Any answer has a response.
            status = _status(error)
            if status in (None, 401, 403):
                reason = "denies access" if status else "cannot be reached"
                log.info("The hub %s, so %s comes from the cache.", reason, self.name)
                return replace(self, is_offline=True, is_denied=bool(status))
        return self


@dataclass(frozen=True)
class ModelSource:
    repository: Repository
    trust_remote_code: bool
    # Whether this is a config shipped for planning, in place of the hub's.
    is_shape: bool = False
    # A starting adapter or a result, whose tokenizer, template and stop tokens come before the model's own.
    tokenizer_from: Repository | None = None

    @classmethod
    def open(cls, name: str, revision: str | None, trust_remote_code: bool) -> "ModelSource":
        return cls(Repository("model.name", name, revision).pinned("config.json"), trust_remote_code)

    def config(self) -> Any:
        return self._load(self.repository, AutoConfig, "config")

    def with_tokenizer_of(self, repository: Repository) -> "ModelSource":
        return replace(self, tokenizer_from=repository)

    def as_published(self) -> "ModelSource":
        return replace(self, tokenizer_from=None)

    @property
    def tokenizer_repository(self) -> Repository:
        return self.tokenizer_from if self.tokenizer_from and self.tokenizer_from.has_tokenizer() else self.repository

    @property
    def has_other_tokenizer(self) -> bool:
        return self.tokenizer_repository != self.repository

    def stored_tokenizer(self) -> Any:
        """Load the tokenizer just as its files have it."""
        repository = self.tokenizer_repository
        if not repository.has_tokenizer():
            raise NoTokenizer(f"{repository.name} has no tokenizer. Add one, or give the data as input_ids.")
        for name in _OPTIONAL_TOKENIZER_FILES:
            repository.find(name)
        # The model's type decides the tokenizer's class, and an adapter has no config.json to give it.
        options = {"config": self.config()} if self.has_other_tokenizer else {}
        return self._load(repository, AutoTokenizer, "tokenizer", **options)

    def tokenizer(self, chat_template: str | None) -> Any:
        tokenizer = self.stored_tokenizer()
        if chat_template:
            tokenizer.chat_template = _template_text(chat_template)
        elif self.has_other_tokenizer and tokenizer.chat_template:
            record = self.tokenizer_repository.record()
            if not record or record.settings.get("data.system_prompt"):
                # That prompt comes with the recipe, where the user can change it. One from a merged base stays.
                tokenizer.chat_template = without_system_prompt(tokenizer.chat_template)
        elif self.has_other_tokenizer and self.repository.has_tokenizer():
            tokenizer.chat_template = self.as_published().stored_tokenizer().chat_template
        for name in ("chat_template.json", "processor_config.json"):
            if not tokenizer.chat_template and (file := self.repository.find(name)):
                with self.repository.reading(name):
                    tokenizer.chat_template = json.loads(file.read_bytes()).get("chat_template")
        return tokenizer

    def generation_settings(self) -> dict[str, Any]:
        """Read generation_config.json, or else what transformers would make of the model's config."""
        with self.repository.reading("generation config"):
            own = self.tokenizer_from and self.tokenizer_from.find(GENERATION_CONFIG)
            if file := own or self.repository.find(GENERATION_CONFIG):
                return dict(json.loads(file.read_bytes()))
            return dict(json.loads(GenerationConfig.from_model_config(self.config()).to_json_string()))

    def stop_tokens(self) -> list[int]:
        """List the tokens at which the published model's generation stops."""
        stops = self.generation_settings().get("eos_token_id")
        return [token for token in (stops if isinstance(stops, list) else [stops]) if token is not None]

    def has_tokenizer(self) -> bool:
        return self.tokenizer_repository.has_tokenizer()

    def has_weights_here(self) -> bool:
        repository = self.repository
        if repository.is_local:
            return not self.is_shape
        names = [f"{name}{ending}" for name in WEIGHT_FILES for ending in ("", ".index.json")]
        cached = (hub.try_to_load_from_cache(repository.name, name, revision=repository.revision) for name in names)
        return any(isinstance(path, str) for path in cached)

    def weight_files(self) -> list[Path]:
        for name in WEIGHT_FILES:
            if single := self.repository.find(name):
                return [single]
            if index := self.repository.find(f"{name}.index.json"):
                with self.repository.reading(index.name):
                    parts = sorted(set(json.loads(index.read_text())["weight_map"].values()))
                return [self.repository.require(part) for part in parts]
        return [self.repository.require(WEIGHT_FILES[0])]

    def weight_keys(self) -> set[str] | None:
        """List the keys of the safetensors files, without fetching their tensors. None if the files cannot be had."""
        repository, name = self.repository, WEIGHT_FILES[0]
        if index := repository.find(f"{name}.index.json"):
            with repository.reading(index.name):
                return set(json.loads(index.read_bytes())["weight_map"])
        if self.has_weights_here():
            return set(TensorFiles(self.weight_files()).shapes) if repository.find(name) else None
        if repository.is_local or repository.uses_only_the_cache:
            return None
        with repository.reading(name):
            return set(hub.parse_safetensors_file_metadata(repository.name, name, revision=repository.revision).tensors)

    def _load(self, repository: Repository, auto_class: Any, what: str, **options: Any) -> Any:
        with repository.reading(what):
            options |= {"revision": repository.revision, "local_files_only": repository.is_offline}
            return auto_class.from_pretrained(repository.name, trust_remote_code=self.trust_remote_code, **options)


def adapter_repository(name: str) -> Repository:
    """Open an adapter's folder, or `org/name[@revision]` on the Hub."""
    key = "model.adapter"
    if Path(name).is_absolute():
        return Repository(key, name).pinned(ADAPTER_CONFIG)
    name, _, revision = name.partition("@")
    return Repository(key, name, revision or None).pinned(ADAPTER_CONFIG)


def shipped_shape(name: str) -> ModelSource | None:
    shapes = bundled_folder() / "shapes"
    folder = read_mapping(shapes / "names.yaml").get(name)
    return ModelSource(Repository("model.name", str(shapes / folder)), False, is_shape=True) if folder else None


def _template_text(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        raw = named_templates().get(template.lower(), Path(template)).read_bytes()
        return raw.decode(text_encoding(raw)).replace("\r\n", "\n")
    except (OSError, UnicodeError):
        raise BadInput(
            f"data.chat_template={template} is neither Jinja text nor a readable text file, nor a template's name. "
            + did_you_mean(template, named_templates())
        ) from None
