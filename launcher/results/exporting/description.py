"""Writing all of a result that training does not change: its tokenizer, template, stop tokens and record."""

import json
import logging
import shutil
from pathlib import Path

from launcher.model.result_record import KEPT_SETTINGS, Base, ResultRecord
from launcher.model.spec import ModelSpec
from launcher.model.towers import PROCESSOR_FILES, is_image_text
from launcher.recipe.saved import flat_settings
from launcher.recipe.schema import DataSection, Recipe
from launcher.results.exporting.carried_files import carried_files, licence_of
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
    """Record what a model is trained from and with. `describe` adds what concerns its tokens."""
    repository = spec.source.repository
    digest = base_digest(spec.source.weight_files()[0].parent)
    settings = {
        key: value
        for key, value in flat_settings(recipe).items()
        if key in KEPT_SETTINGS or (key.startswith(("method.", "objective.")) and key != "objective.reference")
    }
    if spec.adapter:
        settings["method.embeddings"] = spec.trains_embeddings
    return ResultRecord(
        base=Base(name=repository.name, revision=repository.revision, digest=digest, licence=licence_of(repository)),
        settings=settings,
        has_conversations=has_conversations,
        reference=reference_identity(recipe),
        starting_adapter_name=None if str(recipe.model.adapter).startswith("/") else recipe.model.adapter,
    )


def reference_identity(recipe: Recipe) -> str | None:
    name = recipe.objective.reference
    return content_digest(Path(name)) if name and name.startswith("/") and Path(name).exists() else name


def describe(folder: Path, spec: ModelSpec, data: DataSection, record: ResultRecord) -> ResultRecord:
    """Write the files into `folder`, and return the record with what they hold."""
    source, serving = spec.source, Serving.of(spec, data, record.has_conversations)
    for name, file in carried_files(source, serving.tokenizer).items():
        shutil.copyfile(file, folder / name)
    if is_image_text(spec.config()) and not any((folder / name).exists() for name in PROCESSOR_FILES):
        log.warning("no processor files of %s are at hand, so the result lacks them.", source.repository.name)
    (folder / GENERATION_CONFIG).write_text(json.dumps(serving.generation_settings(spec), indent=2) + "\n")
    found: dict[str, object] = {"stop_tokens": serving.stops, "vocabulary": spec.grown_vocabulary or record.vocabulary}
    if (tokenizer := serving.tokenizer) is not None:
        with source.tokenizer_repository.reading("tokenizer files"):
            stored = source.stored_tokenizer()
            write_tokens(folder, tokenizer, stored)
            if spec.adapter:
                write_tokenizer_class(folder, tokenizer)
            write_template(folder, tokenizer.chat_template, stored.chat_template)
            write_processor_template(folder, tokenizer, data)
        base = source.as_published()
        base_stops = base.stop_tokens()
        added_stops = [token for token in serving.stops if token not in base_stops]
        base_template = base.tokenizer(None).chat_template if base.has_tokenizer() else None
        found["added_stops"] = [str(text) for text in tokenizer.convert_ids_to_tokens(added_stops)]
        found["token_ids"] = serving.new_token_ids(spec)
        found["changes_template"] = tokenizer.chat_template != base_template
    return write_record(folder, record.model_copy(update=found))


def write_record(folder: Path, record: ResultRecord) -> ResultRecord:
    """Write the record, with a list of the files that are in its folder now."""
    files = {str(file.relative_to(folder)): file.stat().st_size for file in sorted(folder.rglob("*")) if file.is_file()}
    files.pop(ResultRecord.FILE, None)
    digests = {name: file_digest(folder / name)[:16] for name in files if not name.endswith(".safetensors")}
    record = record.model_copy(update={"files": files, "digests": digests})
    record.write(folder)
    return record
