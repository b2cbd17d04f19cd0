"""Reading a model's config, tokenizer, generation settings and list of weight files from its repository."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from launcher.data.chat.system_prompt import Template, without_system_prompt
from launcher.errors import BadInput, did_you_mean
from launcher.model.repository import Repository
from launcher.model.weights.files import TensorFiles
from launcher.recipe.files import read_mapping
from launcher.utils.decoding import text_encoding
from launcher.utils.model_files import GENERATION_CONFIG, PROCESSOR_TEMPLATE_FILES, WEIGHT_FILES
from launcher.utils.places import bundled_folder, named_templates

# We download these files ourselves before transformers loads a tokenizer. If transformers downloaded them, it would
# treat a Hub failure as a missing optional file, and load the tokenizer without that file.
_OPTIONAL_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
)


class NoTokenizer(BadInput):
    """The model's repository has no tokenizer files."""


@dataclass(frozen=True)
class ModelSource:
    """Where a job's model comes from. The tokenizer may come from a different repository than the weights."""

    repository: Repository
    trust_remote_code: bool
    # True if `repository` holds only a config that ships with shardfit for offline planning, and no weights.
    is_shape: bool = False
    # The repository of a fine-tune: either an adapter, or a full model that shardfit trained. If this is set, the
    # tokenizer, chat template and stop tokens come from the fine-tune and not from the base model.
    tokenizer_from: Repository | None = None

    @classmethod
    def open(cls, name: str, revision: str | None, trust_remote_code: bool) -> "ModelSource":
        return cls(Repository("model.name", name, revision).pinned("config.json"), trust_remote_code)

    def config(self) -> PreTrainedConfig:
        return self._load(self.repository, AutoConfig, "config")

    def with_tokenizer_of(self, repository: Repository) -> "ModelSource":
        return replace(self, tokenizer_from=repository)

    def as_published(self) -> "ModelSource":
        """Return a copy that uses the base model's tokenizer, chat template and stop tokens, not a fine-tune's."""
        return replace(self, tokenizer_from=None)

    @property
    def tokenizer_repository(self) -> Repository:
        return self.tokenizer_from if self.tokenizer_from and self.tokenizer_from.has_tokenizer() else self.repository

    @property
    def processor_repository(self) -> Repository:
        """The repository or folder that holds the base model's image processor.

        For a model config that is bundled with shardfit, this is the config's `processor/` subfolder. The tokenizer in
        that subfolder knows only the image tokens. It is kept out of the config's folder so that it is never used to
        tokenize data.
        """
        return Repository("model.name", f"{self.repository.name}/processor") if self.is_shape else self.repository

    @property
    def has_other_tokenizer(self) -> bool:
        return self.tokenizer_repository != self.repository

    def stored_tokenizer(self) -> PreTrainedTokenizerBase:
        """Load the tokenizer exactly as it is stored, without changing its chat template."""
        repository = self.tokenizer_repository
        if not repository.has_tokenizer():
            raise NoTokenizer(f"{repository.name} has no tokenizer. Add one, or give the data as input_ids.")
        for name in _OPTIONAL_TOKENIZER_FILES:
            repository.find(name)
        # AutoTokenizer chooses its class from the model's config. An adapter has no config.json, so pass the base's.
        options = {"config": self.config()} if self.has_other_tokenizer else {}
        return self._load(repository, AutoTokenizer, "tokenizer", **options)

    def tokenizer(self, chat_template: str | None) -> PreTrainedTokenizerBase:
        """Load the tokenizer, and give it the first of these chat templates that exists.

        1. `chat_template`, which is Jinja text, a file's path or a bundled template's name.
        2. The template in the `tokenizer_from` repository.
        3. The template of the model's tokenizer.
        4. The template of the model's processor.
        """
        tokenizer = self.stored_tokenizer()
        if chat_template:
            tokenizer.chat_template = _template_text(chat_template)
        elif self.has_other_tokenizer and tokenizer.chat_template:
            record = self.tokenizer_repository.record()
            if not record or record.settings.get("data.system_prompt"):
                # The run that exported this tokenizer may have built its `data.system_prompt` into the chat template.
                # Remove that prompt, because the current recipe's system prompt applies now, and may differ.
                tokenizer.chat_template = without_system_prompt(tokenizer.chat_template)
        elif self.has_other_tokenizer and self.repository.has_tokenizer():
            tokenizer.chat_template = self.as_published().stored_tokenizer().chat_template
        tokenizer.chat_template = self.or_processor_template(tokenizer.chat_template)
        return tokenizer

    def or_processor_template(self, template: Template | None) -> Template | None:
        """Return `template` if it is set, and otherwise the chat template of the model's multimodal processor."""
        for name in PROCESSOR_TEMPLATE_FILES:
            if not template and (file := self.repository.find(name)):
                with self.repository.reading(name):
                    template = json.loads(file.read_bytes()).get("chat_template")
        return template

    def generation_settings(self) -> dict[str, Any]:
        """Read generation_config.json. Without that file, derive the settings from the config as transformers does."""
        with self.repository.reading("generation config"):
            override = self.tokenizer_from and self.tokenizer_from.find(GENERATION_CONFIG)
            if file := override or self.repository.find(GENERATION_CONFIG):
                return dict(json.loads(file.read_bytes()))
            return dict(json.loads(GenerationConfig.from_model_config(self.config()).to_json_string()))

    def stop_tokens(self) -> list[int]:
        """Return the token ids at which generation stops, according to the generation settings."""
        stops = self.generation_settings().get("eos_token_id")
        return [token for token in (stops if isinstance(stops, list) else [stops]) if token is not None]

    def has_tokenizer(self) -> bool:
        return self.tokenizer_repository.has_tokenizer()

    def has_weights_here(self) -> bool:
        """Return whether the weights are in a local folder or have been downloaded to the cache."""
        repository = self.repository
        if repository.is_local:
            return not self.is_shape
        names = [f"{name}{ending}" for name in WEIGHT_FILES for ending in ("", ".index.json")]
        cached = (hub.try_to_load_from_cache(repository.name, name, revision=repository.revision) for name in names)
        return any(isinstance(path, str) for path in cached)

    def weight_files(self) -> list[Path]:
        """Return the paths of the weight files, downloading them if necessary."""
        for name in WEIGHT_FILES:
            if single := self.repository.find(name):
                return [single]
            if index := self.repository.find(f"{name}.index.json"):
                with self.repository.reading(index.name):
                    parts = sorted(set(json.loads(index.read_text())["weight_map"].values()))
                return [self.repository.require(part) for part in parts]
        return [self.repository.require(WEIGHT_FILES[0])]

    def weight_keys(self) -> set[str] | None:
        """Return the safetensors files' keys without downloading the tensors, or None if the files are unavailable."""
        repository = self.repository
        name = WEIGHT_FILES[0]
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


def shipped_shape(name: str) -> ModelSource | None:
    """Return a source for the copy of a Hub model's config that ships with shardfit, or None if there is no copy.

    Such a source has no weights. It allows planning without a network.
    """
    shapes = bundled_folder() / "shapes"
    folder = read_mapping(shapes / "names.yaml").get(name)
    if not folder:
        return None
    return ModelSource(Repository("model.name", str(shapes / folder)), trust_remote_code=False, is_shape=True)


def _template_text(template: str) -> str:
    """Return the Jinja text for the `data.chat_template` setting.

    The setting may be the Jinja text itself, the name of a bundled template, or a file's path.
    """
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
