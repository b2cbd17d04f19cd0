"""The base of an adapter or a result: finding it again, and telling it from any other model."""

from pathlib import Path
from typing import Any

from launcher.data.chat.system_prompt import system_prompt_in
from launcher.errors import BadInput
from launcher.model.adapters.config import read_adapter_config
from launcher.model.repository import Repository
from launcher.model.result_record import Base, ResultRecord
from launcher.model.source import ModelSource
from launcher.recipe.compose import NO_MODEL
from launcher.results.locating import is_model, is_run
from launcher.runs.record import earlier_results
from launcher.runs.upgrade import is_sampled, is_unchanged, record_of_an_adapter
from launcher.utils.digests import base_digest
from launcher.utils.model_files import ADAPTER_CONFIG, BASE_CONFIG
from launcher.utils.places import moved_along


def adapter_record(repository: Repository) -> ResultRecord:
    """Read an adapter's record. For one that has none, make one from its other files."""
    if record := repository.record():
        return record
    config, folder = read_adapter_config(repository), repository.require(ADAPTER_CONFIG).parent
    for name in ("README.md", BASE_CONFIG):
        repository.find(name)
    record = record_of_an_adapter(folder, Base(name=_named_base(config, folder), revision=config.revision))
    template = repository.find("chat_template.jinja")
    prompt = system_prompt_in(template.read_text(encoding="utf-8", errors="replace")) if template else None
    own: dict[str, Any] = {"data.system_prompt": prompt, "method.rank": config.r, "method.alpha": config.lora_alpha}
    own |= {"method.dropout": config.lora_dropout, "method.experts": bool(config.target_parameters)}
    own |= {"method.rslora": config.use_rslora, "method.dora": config.use_dora}
    return record.model_copy(update={"settings": own | record.settings})


def _named_base(config: Any, folder: Path) -> str:
    """PEFT stores a local base's path as it was typed, which may have been from here or from beside the adapter."""
    name = str(config.base_model_name_or_path or NO_MODEL)
    return next((str(path.resolve()) for path in (Path(name), folder.parent / name) if is_model(path)), name)


def _has_digest(folder: Path, digest: str) -> bool:
    return is_unchanged(str(folder), digest) if is_sampled(digest) else base_digest(folder) == digest


def local_base(base: Base, named: Path) -> Path | None:
    """Find a base at a path, or among the results of the run there. A run that went on has moved it aside."""
    run = named if is_run(named) else named.parent if named.name == "model" else None
    folders = [run / "model", *earlier_results(run)] if run else [named]
    folders = [folder for folder in folders if is_model(folder)]
    return next((folder for folder in folders if not base.digest or _has_digest(folder, base.digest)), None)


def recorded_base(base: Base, result: Path, owner: str) -> dict[str, Any]:
    """Give the settings that name the base of the result in `result`, which messages call `owner`."""
    if base.name == NO_MODEL:
        raise BadInput(f"{owner} does not say which model it is for. Add model.name=<that model>.")
    if base.is_on_the_hub:
        return {"model.name": base.name, "model.revision": base.revision}
    if not base.is_local:
        raise BadInput(f"{owner} was trained on a local model called {base.name}. Add model.name=<that model>.")
    nearby = moved_along(Path(base.name), result) if base.digest and result.is_absolute() else []
    for place in (Path(base.name), *nearby):
        if folder := local_base(base, place):
            return {"model.name": str(folder), "model.revision": None}
    fate = "holds other weights now" if is_model(Path(base.name)) else "is gone"
    raise BadInput(f"{owner} was trained on {base.name}, which {fate}. Add model.name=<where that model is now>.")


def is_same_base(base: Base, source: ModelSource) -> bool:
    """Say whether a model is an adapter's base: by its weights where both are at hand, and otherwise by its name."""
    repository = source.repository
    if base.name == NO_MODEL:
        return True
    if base.is_on_the_hub and repository.name.lower() == base.name.lower():
        is_commit = len(base.revision or "") == 40
        if source.is_shape or not is_commit or repository.revision == base.revision:
            return True
    digest = base.digest or (base_digest(Path(base.name)) if base.is_local and is_model(Path(base.name)) else None)
    if digest and (source.has_weights_here() or not repository.is_local):
        return _has_digest(source.weight_files()[0].parent, digest)
    is_in_the_hubs_cache = f"models--{base.name.replace('/', '--')}" in Path(repository.name).parts
    can_be_a_copy = repository.is_local or base.is_local
    return is_in_the_hubs_cache or (
        can_be_a_copy and Path(base.name).name.lower() == Path(repository.name).name.lower()
    )
