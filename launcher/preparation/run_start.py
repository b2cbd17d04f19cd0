"""Writing a run's start/ folder, from which its checkpoints and its result take all but their weights."""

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


def write_start(folder: RunFolder, spec: ModelSpec, recipe: Recipe, has_conversations: bool, identity: str) -> None:
    """Write it, unless this very run has. A run that goes on has the same inputs, since its settings are the same."""
    before = read_result_record(folder.start.result)
    if before and before.run == identity:
        moved = before.with_base_at(spec.source.repository.name, spec.source.repository.revision)
        if moved != before:
            replace_json(folder.start.result / ResultRecord.FILE, moved.model_dump(mode="json"))
        return
    with folder.new_start() as start:
        record = new_record(spec, recipe, has_conversations).model_copy(update={"run": identity})
        if recipe.model.adapter:
            _copy_adapter(adapter_repository(recipe.model.adapter), start.adapter)
            record = record.model_copy(update={"starting_adapter": adapter_digest(start.adapter)})
        if (template := recipe.data.chat_template or "").startswith("/") and Path(template).is_file():
            shutil.copyfile(template, start.template)
        start.result.mkdir()
        describe(start.result, spec, recipe.data, record)


def _copy_adapter(repository: Repository, copy: Path) -> None:
    folder = repository.require(model_files.ADAPTER_CONFIG).parent
    others = [file for name in (ResultRecord.FILE, "README.md") if (file := repository.find(name))]
    record = repository.record()
    others += [file for name in (record.files if record else ()) if "/" not in name and (file := repository.find(name))]
    for file in {*model_files.adapter_files(folder), *model_files.text_files(folder), *others}:
        target = copy / file.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
