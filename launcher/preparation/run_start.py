"""Writing a run's start/ folder, which holds the files that all its checkpoints and its final model share.

These are the model config, the tokenizer, and the adapter that training started from, if any.
"""

import logging
import shutil
from pathlib import Path

from launcher.model.repository import Repository, adapter_repository
from launcher.model.result_record import ResultRecord, read_result_record
from launcher.model.spec import ModelSpec
from launcher.recipe.schema import Recipe
from launcher.results.exporting.description import describe, new_record
from launcher.runs.folder import RunFolder
from launcher.utils import model_files
from launcher.utils.digests import adapter_digest
from launcher.utils.disk import replace_json

log = logging.getLogger(__name__)


def write_start(
    folder: RunFolder, spec: ModelSpec, recipe: Recipe, has_conversations: bool, has_images: bool, identity: str
) -> None:
    """Write the run's start/ folder, which holds the model config, the tokenizer and any initial adapter.

    A resumed run keeps its existing start/ folder. Only the recorded path of the base model is updated, if that model
    has moved.
    """
    before = read_result_record(folder.start.result)
    if before and before.run == identity:
        if has_images and before.images and before.images.backend:
            _warn_of_another_backend(before.images.backend, spec.processor().backend)
        moved = before.with_base_at(spec.source.repository.name, spec.source.repository.revision)
        if moved != before:
            replace_json(folder.start.result / ResultRecord.FILE, moved.model_dump(mode="json"))
        return
    with folder.new_start() as start:
        record = new_record(spec, recipe, has_conversations).model_copy(update={"run": identity})
        if recipe.model.adapter:
            _copy_adapter(adapter_repository(recipe.model.adapter), start.adapter)
            record = record.model_copy(update={"starting_adapter": adapter_digest(start.adapter)})
        template = recipe.data.chat_template or ""
        if template.startswith("/") and Path(template).is_file():
            shutil.copyfile(template, start.template)
        start.result.mkdir()
        describe(start.result, spec, recipe.data, record, begins_on_images=has_images)


def _warn_of_another_backend(before: str, now: str) -> None:
    """transformers resizes images with torchvision if that is installed, and otherwise with PIL."""
    if before != now:
        log.warning(
            "this run began by resizing its images with %s, and goes on with %s, so their pixels change slightly. To "
            "keep them the same, run it where torchvision is %s.",
            before,
            now,
            "installed" if before == "torchvision" else "not installed",
        )


def _copy_adapter(repository: Repository, copy: Path) -> None:
    """Copy the adapter that training starts from into the folder `copy`, with its tokenizer and metadata files.

    The run then does not depend on the original adapter, which may later be changed or deleted.
    """
    folder = repository.require(model_files.ADAPTER_CONFIG).parent
    names = [ResultRecord.FILE, model_files.MODEL_CARD]
    if record := repository.record():
        names += [name for name in record.files if "/" not in name]
    others = [file for name in names if (file := repository.find(name))]
    for file in {*model_files.adapter_files(folder), *model_files.text_files(folder), *others}:
        target = copy / file.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
