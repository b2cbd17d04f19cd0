"""Loading an image-text model's processor, without its parts for video and audio.

`AutoProcessor` would load those parts too. A video processor always needs torchvision, which images often do not.
"""

import inspect
import json
from typing import Any

import transformers
from transformers import PROCESSOR_MAPPING, PreTrainedTokenizerBase

# In transformers 5.17, the top-level name `AutoImageProcessor` demands torchvision. The class itself does not need it.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from launcher.data.chat.system_prompt import without_system_prompt
from launcher.data.images.processor import Processor
from launcher.errors import BadInput, Refusal, first_line
from launcher.model.repository import Repository
from launcher.model.source import ModelSource
from launcher.utils.model_files import PROCESSOR_TEMPLATE_FILES

_SETTINGS_FILES = ("processor_config.json", "preprocessor_config.json")


def load_processor(source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> Processor:
    """Load the model's processor, and give it `tokenizer` as its tokenizer.

    A trained model's processor files take priority over its base model's.
    """
    config = source.config()
    repository = _repository_with_processor(source)
    settings = _read(repository, "processor_config.json")
    try:
        stock_class = _processor_class(repository, source)
        options = {"revision": repository.revision, "local_files_only": repository.is_offline}
        image_processor = AutoImageProcessor.from_pretrained(repository.name, trust_remote_code=False, **options)
        parts = dict.fromkeys(stock_class.get_attributes()) | {
            "tokenizer": tokenizer,
            "image_processor": image_processor,
        }
        accepted = inspect.signature(stock_class.__init__).parameters
        arguments = {name: value for name, value in settings.items() if name in accepted} | parts
        # The transformers processor class rejects None for a component such as its video processor, which is not
        # loaded. So make a subclass without that check.
        unchecked = type(stock_class.__name__, (stock_class,), {"check_argument_for_proper_class": lambda *_: None})
        return Processor(unchecked(**arguments), config.image_token_id)
    except (ImportError, ValueError, AttributeError, TypeError, KeyError, OSError) as error:
        name = source.repository.name
        if "torchvision" in f"{error} {error.__cause__}".lower():
            advice = 'Install it with the `images` extra, as in pip install ".[images]".'
            raise Refusal("unsupported", f"the processor of {name} needs torchvision. {advice}") from None
        if isinstance(error, AttributeError) and "NoneType" in str(error):
            reason = "does not work without its part for video or audio, which shardfit does not load"
            raise Refusal("unsupported", f"the processor of {name} {reason}. Name another model.") from error
        raise Refusal("unsupported", f"the processor of {name} cannot be loaded: {first_line(error)}") from error


def processor_template(source: ModelSource) -> str | None:
    """Return the chat template that the processor has in a file of its own, apart from the tokenizer's, if any."""
    repository = _repository_with_processor(source)
    # A processor reads chat_template.json first, then the tokenizer's chat_template.jinja, then processor_config.json.
    names = PROCESSOR_TEMPLATE_FILES[:1] if repository.find("chat_template.jinja") else PROCESSOR_TEMPLATE_FILES
    for name in names:
        if isinstance(template := _read(repository, name).get("chat_template"), str):
            return str(without_system_prompt(template))
    return None


def undo_earlier_budget(processor: Processor, source: ModelSource) -> None:
    """If an earlier run wrote its `data.image_tokens` into the processor's files, restore the base model's limit."""
    record = _repository_with_processor(source).record()
    if record and record.images and record.images.base_settings:
        processor.use_settings(processor.settings | record.images.base_settings)


def _repository_with_processor(source: ModelSource) -> Repository:
    for repository in filter(None, (source.tokenizer_from, source.processor_repository)):
        if [name for name in _SETTINGS_FILES if repository.find(name)]:
            return repository
    raise BadInput(
        f"{source.repository.name} has no preprocessor_config.json, so it is not known how to prepare images for it. "
        "Copy that file from the model that it was made from."
    )


def _processor_class(repository: Repository, source: ModelSource) -> Any:
    for name in (*_SETTINGS_FILES, "tokenizer_config.json"):
        if named := _read(repository, name).get("processor_class"):
            return getattr(transformers, named)
    return PROCESSOR_MAPPING[type(source.config())]


def _read(repository: Repository, name: str) -> dict[str, Any]:
    file = repository.find(name)
    with repository.reading(name):
        return json.loads(file.read_bytes()) if file else {}
