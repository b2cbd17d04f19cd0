"""Locating the base model that a model or adapter was fine-tuned from, and checking that a given model is that base."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.data.chat.system_prompt import system_prompt_in
from launcher.errors import BadInput
from launcher.model.adapters.config import read_adapter_config
from launcher.model.repository import Repository
from launcher.model.result_record import Base, ResultRecord
from launcher.model.source import ModelSource
from launcher.recipe.compose import NO_MODEL
from launcher.results.locating import is_model, is_run
from launcher.runs.record import earlier_results
from launcher.runs.upgrade import has_base_digest, record_of_an_adapter
from launcher.utils.digests import base_digest
from launcher.utils.model_files import ADAPTER_CONFIG, BASE_CONFIG, CHAT_TEMPLATE, MODEL_CARD
from launcher.utils.places import moved_along

if TYPE_CHECKING:
    from peft import LoraConfig


def adapter_record(repository: Repository) -> ResultRecord:
    """Read an adapter's shardfit.json, which records its base model and training settings.

    If the adapter has no shardfit.json, infer those from its other files, such as adapter_config.json.
    """
    if record := repository.record():
        return record
    config = read_adapter_config(repository)
    folder = repository.require(ADAPTER_CONFIG).parent
    for name in (MODEL_CARD, BASE_CONFIG):
        # The call is for its side effect: if the adapter is on the Hub, the file is downloaded into `folder`.
        repository.find(name)
    record = record_of_an_adapter(folder, Base(name=_named_base(config, folder), revision=config.revision))
    template = repository.find(CHAT_TEMPLATE)
    prompt = system_prompt_in(template.read_text(encoding="utf-8", errors="replace")) if template else None
    inferred: dict[str, Any] = {
        "data.system_prompt": prompt,
        "method.rank": config.r,
        "method.alpha": config.lora_alpha,
        "method.dropout": config.lora_dropout,
        "method.experts": bool(config.target_parameters),
        "method.rslora": config.use_rslora,
        "method.dora": config.use_dora,
    }
    return record.model_copy(update={"settings": inferred | record.settings})


def _named_base(config: "LoraConfig", folder: Path) -> str:
    """Return the base model that an adapter's config names, as an absolute path if it is a local folder."""
    name = str(config.base_model_name_or_path or NO_MODEL)
    # PEFT stores the base model's path as the user typed it. So a relative path may start from the working folder, or
    # from the parent of the adapter's folder.
    return next((str(path.resolve()) for path in (Path(name), folder.parent / name) if is_model(path)), name)


def local_base(base: Base, named: Path) -> Path | None:
    """Return the local folder that holds a trained model's base model, or None if no folder matches.

    `base` is the record of the base model, and `named` is the path at which to look. A folder matches if the hash of
    its weights and config equals `base.digest`, or if no hash was recorded. When a finished run is trained for more
    steps, its old model/ is renamed to model-step-N/. So if `named` is a run folder or a run's model/, that run's
    model-step-N/ folders are searched too.
    """
    if is_run(named):
        folders = [named / "model", *earlier_results(named)]
    elif named.name == "model":
        folders = [named, *earlier_results(named.parent)]
    else:
        folders = [named]
    folders = [folder for folder in folders if is_model(folder)]
    return next((folder for folder in folders if not base.digest or has_base_digest(folder, base.digest)), None)


def recorded_base(base: Base, result: Path, owner: str) -> dict[str, Any]:
    """Return the `model.name` and `model.revision` settings that load the base model described by `base`.

    `result` is the path of the model that was fine-tuned from that base. `owner` is what error messages call the
    fine-tuned model, such as "this model".
    """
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
    """Return whether `source` is the same model as `base`, the base model that was recorded during fine-tuning.

    The two are compared by a hash of their weights and config if the weights are available, and otherwise by name.
    """
    repository = source.repository
    if base.name == NO_MODEL:
        return True
    if base.is_on_the_hub and repository.name.lower() == base.name.lower():
        is_commit = len(base.revision or "") == 40
        if source.is_shape or not is_commit or repository.revision == base.revision:
            return True
    digest = base.digest or None
    if not digest and base.is_local and is_model(Path(base.name)):
        digest = base_digest(Path(base.name))
    if digest and (source.has_weights_here() or not repository.is_local):
        return has_base_digest(source.weight_files()[0].parent, digest)
    is_in_the_hubs_cache = f"models--{base.name.replace('/', '--')}" in Path(repository.name).parts
    can_be_a_copy = repository.is_local or base.is_local
    has_same_last_name = Path(base.name).name.lower() == Path(repository.name).name.lower()
    return is_in_the_hubs_cache or (can_be_a_copy and has_same_last_name)
