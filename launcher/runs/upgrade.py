"""All that is known of format 1. What it stored is upgraded here, in memory, as it is opened.

Format 1 left out of a run's settings those at their defaults, knew a local model by samples of its files, and kept no
record of a result. Its first release also read conversations otherwise, which `defaults` below 2 shows.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.errors import BadInput
from launcher.model.result_record import Base, ResultRecord
from launcher.utils import model_files
from launcher.utils.places import moved_along

if TYPE_CHECKING:  # Listing runs comes here, and must not import transformers.
    from launcher.model.source import ModelSource
    from launcher.recipe.schema import Recipe

# Among upgraded settings, it shows that their digests are still samples.
_MARK = "format"
_SAMPLE_BYTES = 2**16
_SAMPLED = re.compile("content [0-9a-f]{16}")
_SAMPLED_SUFFIXES = (".json", ".safetensors", ".bin", ".model", ".jinja")
# Keys that came with a new default, and how a run that lacks them was trained.
_ADDED_KEYS = {"data.hold_out": "by_seed", "data.start_each_piece": False}
# The defaults of format 1. Today's may differ, so these never change.
_DECISIVE_DEFAULTS: dict[str, Any] = {
    "model.revision": None,
    "model.rope_scaling": None,
    "model.dropout": None,
    "model.adapter": None,
    "model.special_tokens": {},
    "data.max_length": 2048,
    "data.packing": True,
    "data.shuffle": True,
    "data.chat_template": None,
    "data.template_args": {},
    "data.system_prompt": None,
    "data.train_on": "replies",
    "data.date": "2025-01-01",
    "data.eval_fraction": 0,
    **_ADDED_KEYS,
    "objective.name": "sft",
    "train.batch_size": 16,
    "train.seed": 0,
    "train.precision": "auto",
    "train.clip": 1.0,
    "train.router_loss": 0,
    "optimizer.name": "adamw",
    "optimizer.eps": 1e-8,
    "optimizer.weight_decay": 0,
    "optimizer.schedule": "cosine",
    "optimizer.warmup": 0.03,
    "optimizer.min_lr": 0,
}
_ADAPTER_DEFAULTS: dict[str, Any] = {
    "method.rank": 16,
    "method.alpha": 32,
    "method.dropout": 0,
    "method.targets": "all-linear",
    "method.embeddings": "auto",
    "method.experts": False,
    "method.rslora": False,
    "method.dora": False,
}
_OBJECTIVE_DEFAULTS: dict[str, dict[str, Any]] = {
    "dpo": {"beta": 0.1, "loss": "sigmoid", "label_smoothing": 0, "sft_weight": 0, "reference": None},
    "simpo": {"beta": 2.0, "margin": 0.5},
    "orpo": {"beta": 0.1},
}


def _defaults_of(settings: dict[str, Any]) -> dict[str, Any]:
    objective = _OBJECTIVE_DEFAULTS.get(str(settings.get("objective.name")), {})
    method = {} if settings.get("method.name") == "full" else _ADAPTER_DEFAULTS
    has_short_memory = settings.get("optimizer.name") == "lion" or settings.get("train.precision") == "bf16-pure"
    betas = {"optimizer.betas": [0.9, 0.99 if has_short_memory else 0.999]}
    return _DECISIVE_DEFAULTS | method | betas | {f"objective.{key}": value for key, value in objective.items()}


def upgraded_run(record: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the content of run.json."""
    stored = dict(record["settings"])
    defaulted = {key: value for key, value in _defaults_of(stored).items() if key not in stored}
    # These were stored whether the user wrote them or not.
    defaulted |= {"method.name": "lora"} if stored.get("method.name") == "lora" else {}
    defaulted |= {"model.revision": stored["model.revision"]} if "model.revision" in stored else {}
    result_step = record.get("result_step") or (record["steps"] if record["finished"] else None)
    return record | {
        "settings": _upgraded(stored),
        "defaulted": defaulted,
        "model_step": result_step,
        # A starting adapter did not bring its tokenizer then.
        "keeps_base_tokenizer": "model.adapter" in stored,
    }


def with_added_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """Complete the content of a run.json or a checkpoint.json that was stored before some keys were added."""
    if _ADDED_KEYS.keys() <= stored["settings"].keys():
        return stored
    return stored | {part: _ADDED_KEYS | stored[part] for part in ("settings", "defaulted") if part in stored}


def upgraded_recipe(recipe: "Recipe") -> "Recipe":
    """Complete the recipe that a run saved. Today's have every key."""
    from launcher.recipe.compose import with_values

    missing = {key: value for key, value in _ADDED_KEYS.items() if key not in recipe.written}
    return with_values(recipe, missing, "the run")


def _upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    return _defaults_of(settings) | settings | {_MARK: 1}


def upgraded_manifest(manifest: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """Upgrade the content of checkpoint.json."""
    settings, choice = dict(manifest["settings"]), dict(manifest["choice"])
    return manifest | {
        "settings": _upgraded(settings),
        "choice": choice | {"savings": sorted(key for key, value in choice.items() if value is True)},
        "first_loss": _first_loss(checkpoint.parent.parent / "metrics.jsonl"),
        "data": dict(manifest["data"]) | {"may_be_outdated": True},
    }


def _first_loss(metrics: Path) -> float | None:
    with suppress(OSError, ValueError, LookupError, TypeError), metrics.open("rb") as lines:
        line = json.loads(lines.readline())
        return float(line["loss"]) if line["step"] == 1 else None
    return None


def upgraded_settings(stored: dict[str, Any], now: dict[str, Any], named: dict[str, Any]) -> dict[str, Any]:
    """Take from the settings `now` the digest of each file that is still the one which format 1 sampled.

    `named` has the path or the Hub's name that each key has now.
    """
    settings = dict(stored)
    if not settings.pop(_MARK, None):
        return settings
    settings |= {key: now[key] for key, name in named.items() if key in now and is_unchanged(name, stored.get(key))}
    if scaling := now.get("model.rope_scaling"):
        length = scaling.get("original_max_position_embeddings")
        if scaling == _stretching_from(length, stored["model.rope_scaling"]):
            settings["model.rope_scaling"] = scaling
    return settings


def is_sampled(digest: str | None) -> bool:
    return bool(_SAMPLED.fullmatch(str(digest)))


def names_as_an_input(settings: dict[str, Any], folder: Path) -> bool:
    """Say whether a run of format 1 needs a folder. It has no copy even of its starting adapter."""
    stored = [settings.get(key) for key in ("model.name", "model.adapter", "objective.reference")]
    return any(is_sampled(digest) and is_unchanged(str(folder), digest) for digest in stored)


def is_unchanged(name: str, stored: str | None) -> bool:
    """Say whether a name on the Hub, a file or a model's folder is the one stored. Stray files may have been added."""
    if not is_sampled(stored):
        return stored in (name, name.partition("@")[0])
    if not (path := Path(name)).is_absolute() or not path.exists():
        return False
    if not path.is_dir():
        return stored == _sampled([path])
    files = [file for file in sorted(path.iterdir()) if file.suffix in _SAMPLED_SUFFIXES and file.is_file()]
    of_text = model_files.text_files(path)
    of_the_model = [file for file in files if file in of_text or model_files.WEIGHTS_OR_CONFIG.fullmatch(file.name)]
    return stored in (_sampled(files), _sampled(of_the_model))


def _sampled(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for start in range(0, size, max(_SAMPLE_BYTES, size // 16)):
                stream.seek(start)
                digest.update(stream.read(_SAMPLE_BYTES))
    return f"content {digest.hexdigest()[:16]}"


def find_input(key: str, recipe: "Recipe", settings: dict[str, Any], result: Path) -> str:
    """Find the file or folder that a key named, where it was or where it has moved to along with the result."""
    section, _, field = key.partition(".")
    name = getattr(getattr(recipe, section), field)
    nearby = moved_along(Path(name), result) if name.startswith("/") and not recipe.is_overridden(key) else []
    # A run that goes on moves its model/ aside.
    aside = [other for path in (Path(name), *nearby) if path.name == "model" for other in path.parent.glob("model-*")]
    for place in (name, *map(str, [*nearby, *aside])):
        if is_unchanged(place, settings.get(key)):
            return place
    raise BadInput(f"{key}={name} is not what this run was trained with. Add {key}=<where that is now>.")


def values_as_trained(checkpoint: Path, recipe: "Recipe", source: "ModelSource", result: Path | None) -> dict[str, Any]:
    """Give the values with which today's code builds a checkpoint's model as format 1 trained it.

    Such a checkpoint has only weights, and the rest comes from the files that its recipe names. If one of those has
    changed, the run's `result` stands in: it has the same template, and an adapter of the same form.
    """
    from launcher.data.chat.template import DEFAULT_TEMPLATE

    manifest = json.loads((checkpoint / "checkpoint.json").read_bytes())
    settings, values = manifest["settings"], rope_scaling_as_trained(recipe, source)
    inputs = [
        ("model.adapter", recipe.model.adapter, ""),
        ("data.chat_template", recipe.data.chat_template, "chat_template.jinja"),
    ]
    for key, name, within_result in inputs:
        is_chosen_now = key == "data.chat_template" and recipe.is_overridden(key)
        if not name or is_chosen_now:
            continue
        try:
            values[key] = find_input(key, recipe, settings, checkpoint)
        except BadInput:
            if not result:
                raise
            values[key] = str(result / within_result)
    overlooked_the_processor = manifest.get("defaults", 1) < 2 and manifest["data"]["has_conversations"]
    if overlooked_the_processor and not recipe.data.chat_template and not source.stored_tokenizer().chat_template:
        values["data.chat_template"] = DEFAULT_TEMPLATE
    return values


def rope_scaling_as_trained(recipe: "Recipe", source: "ModelSource") -> dict[str, Any]:
    """Format 1 replaced a model's own scaling, and took its stretched length for the original one."""
    from launcher.model.configuration import has_own_scaling

    if not recipe.model.rope_scaling or not has_own_scaling(source):
        return {}
    length = source.config().get_text_config().max_position_embeddings
    return {"model.rope_scaling": _stretching_from(length, recipe.model.rope_scaling)}


def _stretching_from(length: int, scaling: dict[str, Any] | None) -> dict[str, Any] | None:
    return scaling and {"original_max_position_embeddings": length} | scaling


def record_of_an_adapter(folder: Path, base: Base) -> ResultRecord:
    """Make the record of an adapter that has none, from its run, its card and the config it keeps for its base."""
    settings: dict[str, Any] = {}
    with suppress(OSError, UnicodeError):
        card = (folder / "README.md").read_text(encoding="utf-8")
        if re.search(r"^A Q(LoRA|DoRA) adapter for .*trained with shardfit", card, re.MULTILINE):
            settings["method.name"] = "qlora"
    with suppress(OSError, ValueError, LookupError, TypeError):
        run = json.loads((folder.parent / "run.json").read_bytes())
        if folder.name == "model" and run["version"] == 1:
            stored = run["settings"]
            settings |= {
                key: stored[key] for key in ("method.name", "data.template_args", "data.date") if key in stored
            }
            if is_sampled(stored["model.name"]):
                base = base.model_copy(update={"digest": stored["model.name"]})
    with suppress(FileNotFoundError):
        settings["model.rope_scaling"] = _scaling_in(json.loads((folder / model_files.BASE_CONFIG).read_bytes()))
    return ResultRecord(base=base, settings=settings)


def _scaling_in(config: dict[str, Any]) -> dict[str, Any] | None:
    text = config.get("text_config") or config
    rotary = text.get("rope_parameters") or {}
    rotary = rotary.get("full_attention") or rotary
    if rotary.get("rope_type", "default") == "default":
        return None
    stretch = rotary["factor"] if rotary["rope_type"] == "linear" else 1
    length = round((text.get("max_position_embeddings") or text["max_seq_len"]) / stretch)
    return _stretching_from(length, {key: value for key, value in rotary.items() if key != "rope_theta"})


def numbered_run(runs: Iterable[Path], variant: Iterable[str], number: int, pattern: str) -> re.Match[str] | None:
    """Find the run of a sweep that format 1 put in a numbered folder. `pattern` matches such names and their number."""
    for run in sorted(runs):
        with suppress(OSError, ValueError, AttributeError):
            if match := re.fullmatch(pattern, run.name):
                stored = json.loads((run / "run.json").read_bytes()).get("variant")
                if sorted(stored) == sorted(variant) if stored else int(match[1]) == number:
                    return match
    return None
