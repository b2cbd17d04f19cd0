"""Writing the files of an exported model other than its weights.

These hold the tokenizer, the chat template, the stop tokens and shardfit's record of how the model was made.
"""

import json
import logging
import shutil
from pathlib import Path

from launcher.data.chat.system_prompt import Template
from launcher.model.result_record import Base, ImageRecord, ResultRecord, is_recorded
from launcher.model.spec import ModelSpec
from launcher.model.towers import PROCESSOR_FILES, is_image_text
from launcher.recipe.saved import flat_settings
from launcher.recipe.schema import DataSection, Recipe
from launcher.results.exporting.adapter_notes import changes_a_tower
from launcher.results.exporting.carried_files import carried_files, licence_of
from launcher.results.exporting.processor_files import write_image_settings
from launcher.results.exporting.serving import Serving
from launcher.results.exporting.tokenizer_files import (
    write_processor_template,
    write_template,
    write_tokenizer_class,
    write_tokens,
)
from launcher.utils.digests import base_digest, content_digest, file_digest
from launcher.utils.model_files import GENERATION_CONFIG

log = logging.getLogger(__name__)


def new_record(spec: ModelSpec, recipe: Recipe, has_conversations: bool) -> ResultRecord:
    """Create the content of a trained model's shardfit.json, with the base model and the training settings.

    The fields about the tokenizer and the stop tokens are filled in later, by `describe`.
    """
    repository = spec.source.repository
    digest = base_digest(spec.source.weight_files()[0].parent)
    settings = {key: value for key, value in flat_settings(recipe).items() if is_recorded(key)}
    if spec.adapter:
        settings["method.embeddings"] = spec.trains_embeddings
    earlier = (spec.source.tokenizer_from or repository).record()
    return ResultRecord(
        base=Base(name=repository.name, revision=repository.revision, digest=digest, licence=licence_of(repository)),
        settings=settings,
        has_conversations=has_conversations,
        images=earlier.images.model_copy(update={"backend": None}) if earlier and earlier.images else None,
        reference=reference_identity(recipe),
        teacher=identity_of_model(recipe.objective.teacher),
        starting_adapter_name=None if str(recipe.model.adapter).startswith("/") else recipe.model.adapter,
    )


def reference_identity(recipe: Recipe) -> str | None:
    """Return an identifier for the reference model of preference tuning (`objective.reference`)."""
    return identity_of_model(recipe.objective.reference)


def identity_of_model(name: str | None) -> str | None:
    """Identify a local model by a hash of its files, and a model on the Hub by its name."""
    return content_digest(Path(name)) if name and name.startswith("/") and Path(name).exists() else name


def describe(
    folder: Path, spec: ModelSpec, data: DataSection, record: ResultRecord, begins_on_images: bool = False
) -> ResultRecord:
    """Write a model's tokenizer, processor, generation config and shardfit.json into `folder`.

    Return the content of shardfit.json, which is `record` with its fields about tokens and files filled in.

    Set `begins_on_images` at the start of a run that trains on images. The run's `data.image_tokens` is then written
    into the processor's files, and every export of the run copies those files.
    """
    source = spec.source
    serving = Serving.of(spec, data, record.has_conversations)
    tokenizer = serving.tokenizer
    for name, file in carried_files(source, tokenizer).items():
        shutil.copyfile(file, folder / name)
    if is_image_text(spec.config()) and not any((folder / name).exists() for name in PROCESSOR_FILES):
        log.warning("no processor files of %s are at hand, so the result lacks them.", source.repository.name)
    (folder / GENERATION_CONFIG).write_text(json.dumps(serving.generation_settings(), indent=2) + "\n")
    fields: dict[str, object] = {"stop_tokens": serving.stops, "vocabulary": spec.grown_vocabulary or record.vocabulary}
    if begins_on_images:
        fields["images"] = write_image_settings(folder, spec, data, record.images)
    elif changes_a_tower(spec) and not record.images:  # The adapter was trained on images by another tool.
        fields["images"] = ImageRecord()
    if tokenizer is not None:
        with source.tokenizer_repository.reading("tokenizer files"):
            stored = source.stored_tokenizer()
            write_tokens(folder, tokenizer, stored)
            if spec.adapter:
                write_tokenizer_class(folder, tokenizer)
            write_template(folder, tokenizer.chat_template, stored.chat_template)
            write_processor_template(folder, tokenizer, data)
        base_stops = source.as_published().stop_tokens()
        added_stops = [token for token in serving.stops if token not in base_stops]
        fields["added_stops"] = [str(text) for text in tokenizer.convert_ids_to_tokens(added_stops)]
        fields["token_ids"] = serving.new_token_ids()
        fields["changes_template"] = tokenizer.chat_template != _base_template(serving, stored.chat_template)
    return write_record(folder, record.model_copy(update=fields))


def _base_template(serving: Serving, stored: Template | None) -> Template | None:
    """Return the base model's chat template.

    `stored` is the template of the tokenizer that the run loaded, which is usually the base model's tokenizer. If the
    run loaded an adapter's tokenizer instead, ignore `stored` and read the template from the base model's tokenizer.
    """
    source = serving.spec.source
    if not source.has_other_tokenizer:
        return source.or_processor_template(stored)
    base_tokenizer = serving.replaced_tokenizer
    return None if base_tokenizer is None else base_tokenizer.chat_template


def write_record(folder: Path, record: ResultRecord) -> ResultRecord:
    """Write `record` to shardfit.json in `folder`, after adding a list of the files that are now in the folder.

    The list has the size of every file, and the digest of every file except the weight files.
    """
    files = {str(file.relative_to(folder)): file.stat().st_size for file in sorted(folder.rglob("*")) if file.is_file()}
    files.pop(ResultRecord.FILE, None)
    digests = {name: file_digest(folder / name)[:16] for name in files if not name.endswith(".safetensors")}
    record = record.model_copy(update={"files": files, "digests": digests})
    record.write(folder)
    return record
