"""Support for runs, checkpoints and adapters in *format 1*, the on-disk format of shardfit's early releases.

They are upgraded in memory when they are opened.

Format 1 differs from the current format in these ways:

- A run's stored settings leave out every key that was at its default.
- A local model or file is identified by a *sampled digest*, which covers only parts of each file.
- A trained model's folder has no shardfit.json (the model's metadata).
- A checkpoint has no start/ folder (the tokenizer, chat template and adapter that the run began with).
- The first release ignored a chat template that was stored with a multimodal model's processor instead of its
  tokenizer. In a checkpoint.json from that release, the `defaults` field is missing or less than 2.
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
from launcher.utils.digests import base_digest
from launcher.utils.places import moved_along

# These imports are for type checking only. They would load transformers, and slow down `shardfit runs`, which imports
# this module.
if TYPE_CHECKING:
    from launcher.model.source import ModelSource
    from launcher.recipe.schema import Recipe

# When a run's settings are read from a file in the old format 1, this key is added to the dict as a marker. It means
# that the file digests in the dict were computed from only samples of each file, and not from whole files.
_MARK = "format"
_SAMPLE_BYTES = 2**16
_SAMPLED = re.compile("content [0-9a-f]{16}")
_SAMPLED_SUFFIXES = (".json", ".safetensors", ".bin", ".model", ".jinja")
# Recipe keys that were added after the first release. A run that began before a key existed was trained as if the key
# had the value given here.
_ADDED_KEYS = {"data.hold_out": "by_seed", "data.start_each_piece": False}
# Run folders in the old format 1 store only the settings that differed from the defaults of their time. These are those
# defaults. Never change them, or the old runs would be read with the wrong settings.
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
    """Return the recipe defaults that applied in the old format 1, for the method, objective and optimizer given."""
    objective = _OBJECTIVE_DEFAULTS.get(str(settings.get("objective.name")), {})
    method = {} if settings.get("method.name") == "full" else _ADAPTER_DEFAULTS
    has_lower_beta2 = settings.get("optimizer.name") == "lion" or settings.get("train.precision") == "bf16-pure"
    betas = {"optimizer.betas": [0.9, 0.99 if has_lower_beta2 else 0.999]}
    return _DECISIVE_DEFAULTS | method | betas | {f"objective.{key}": value for key, value in objective.items()}


def upgraded_run(record: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of a run.json from the old format 1 to the current format."""
    stored = dict(record["settings"])
    defaulted = {key: value for key, value in _defaults_of(stored).items() if key not in stored}
    # Old runs stored `method.name` and `model.revision` even if the user had not set them, so there is no telling
    # whether the user chose them. Assume that the user did not choose the revision. Assume the same of the method if it
    # is "lora", which was the default.
    if stored.get("method.name") == "lora":
        defaulted["method.name"] = "lora"
    if "model.revision" in stored:
        defaulted["model.revision"] = stored["model.revision"]
    result_step = record.get("result_step") or (record["steps"] if record["finished"] else None)
    return record | {
        "settings": _upgraded(stored),
        "defaulted": defaulted,
        "model_step": result_step,
        # In old releases, a run that started from an adapter used the base model's tokenizer, not the adapter's.
        "keeps_base_tokenizer": "model.adapter" in stored,
    }


def with_added_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json or checkpoint.json, with values for settings added since it was written."""
    if _ADDED_KEYS.keys() <= stored["settings"].keys():
        return stored
    return stored | {part: _ADDED_KEYS | stored[part] for part in ("settings", "defaulted") if part in stored}


def upgraded_recipe(recipe: "Recipe") -> "Recipe":
    """Fill in the recipe keys that were added to shardfit after an older run saved its recipe.yaml.

    A recipe.yaml from the current release lists every key, so nothing is filled in for it.
    """
    from launcher.recipe.compose import with_values

    missing = {key: value for key, value in _ADDED_KEYS.items() if key not in recipe.written}
    return with_values(recipe, missing, "the run")


def _upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    return _defaults_of(settings) | settings | {_MARK: 1}


def upgraded_manifest(manifest: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """Convert the content of a checkpoint.json from the old format 1 to the current format.

    Format 1 stored a boolean for each memory optimization. The current format lists the names of those in use.
    """
    settings = dict(manifest["settings"])
    choice = dict(manifest["choice"])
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
    """Make the settings that a run stored in an old format, format 1, comparable with the current settings.

    Format 1 identified a local input, such as a base model, by a digest of only samples of its files. The current
    settings, `now`, have a digest of the whole files, so the two digests never match. If the input is unchanged, its
    stored digest is therefore replaced by the one in `now`.

    `named` maps each input's recipe key, such as `model.name`, to the input's current path or Hub name.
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
    """Return whether a digest is of the kind that the old format 1 used, which hashes only samples of each file."""
    return bool(_SAMPLED.fullmatch(str(digest)))


def has_base_digest(folder: Path, digest: str) -> bool:
    """Return whether the base model in `folder` matches a stored `digest`.

    Both kinds of digest are accepted. The current kind hashes all of the weights and the config. The kind from the old
    format 1 hashes only samples of each file.
    """
    return is_unchanged(str(folder), digest) if is_sampled(digest) else base_digest(folder) == digest


def names_as_an_input(settings: dict[str, Any], folder: Path) -> bool:
    """Return whether a run in the old format 1 uses `folder` as its base model, reference model or starting adapter.

    `settings` are the run's stored settings. Such a run kept no copy of these inputs, so it still needs the folder.
    """
    stored = [settings.get(key) for key in ("model.name", "model.adapter", "objective.reference")]
    return any(is_sampled(digest) and is_unchanged(str(folder), digest) for digest in stored)


def is_unchanged(name: str, stored: str | None) -> bool:
    """Return whether an input, such as a base model, is unchanged since a run in the old format 1 used it.

    `name` is the input's path or Hub name, and `stored` is what the run recorded for it. For a model on the Hub,
    `stored` is its name. For a local file or folder, `stored` is a digest of samples of the files, so that digest is
    computed again and compared.
    """
    if not is_sampled(stored):
        return stored in (name, name.partition("@")[0])
    path = Path(name)
    if not path.is_absolute() or not path.exists():
        return False
    if not path.is_dir():
        return stored == _sampled([path])
    files = [file for file in sorted(path.iterdir()) if file.suffix in _SAMPLED_SUFFIXES and file.is_file()]
    # Unrelated files may have been added to the model's folder since the run stored a digest of that folder. So also
    # compare the stored digest with a digest of only the model's own files.
    text_files = model_files.text_files(path)
    without_strays = [
        file for file in files if file in text_files or model_files.WEIGHTS_OR_CONFIG.fullmatch(file.name)
    ]
    return stored in (_sampled(files), _sampled(without_strays))


def _sampled(files: Iterable[Path]) -> str:
    """Compute the digest that the old format 1 used, which hashes only about 16 evenly spaced blocks of each file."""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for start in range(0, size, max(_SAMPLE_BYTES, size // 16)):
                stream.seek(start)
                digest.update(stream.read(_SAMPLE_BYTES))
    return f"content {digest.hexdigest()[:16]}"


def _find_input(key: str, recipe: "Recipe", settings: dict[str, Any], result: Path) -> str:
    """Return the current path of one of a run's inputs. `key` is the input's recipe key, such as `model.name`.

    Look at the original path first. Then look near `result`, the folder of the trained model, in case the two were
    moved together. The input must match its digest in the run's stored `settings`. Raises `BadInput` if no such input
    is found.
    """
    section, _, field = key.partition(".")
    name = getattr(getattr(recipe, section), field)
    nearby = moved_along(Path(name), result) if name.startswith("/") and not recipe.is_overridden(key) else []
    # The input may have been another run's model/ folder. If that run has trained further since, the folder is now
    # called model-step-N/, so search those folders too.
    aside = [other for path in (Path(name), *nearby) if path.name == "model" for other in path.parent.glob("model-*")]
    for place in (name, *map(str, [*nearby, *aside])):
        if is_unchanged(place, settings.get(key)):
            return place
    raise BadInput(f"{key}={name} is not what this run was trained with. Add {key}=<where that is now>.")


def inputs_as_trained(
    checkpoint: Path, recipe: "Recipe", trust_remote_code: bool, result: Path | None
) -> tuple["ModelSource", dict[str, Any]]:
    """For a checkpoint in the old format 1, return its base model and the recipe overrides needed to load it.

    Such a checkpoint holds only weights. The chat template, and any adapter that the run started from, are read from
    the paths in the run's recipe. If either has changed since training, an override points to `result` instead, which
    is the folder of the run's final model. That folder has the chat template that the run trained with. The trained
    adapter in that folder can stand in for the starting adapter, because the two have the same shapes and the
    checkpoint supplies the weights.
    """
    from launcher.data.chat.template import DEFAULT_TEMPLATE
    from launcher.model.source import ModelSource

    manifest = json.loads((checkpoint / "checkpoint.json").read_bytes())
    settings = manifest["settings"]
    base = _find_input("model.name", recipe, settings, checkpoint)
    source = ModelSource.open(base, recipe.model.revision, trust_remote_code)
    # Use the base model's tokenizer. Old releases did so even for a run that began from an adapter with a tokenizer.
    source = source.with_tokenizer_of(source.repository)

    values = rope_scaling_as_trained(recipe, source)
    inputs = [
        ("model.adapter", recipe.model.adapter, ""),
        ("data.chat_template", recipe.data.chat_template, model_files.CHAT_TEMPLATE),
    ]
    for key, name, within_result in inputs:
        is_chosen_now = key == "data.chat_template" and recipe.is_overridden(key)
        if not name or is_chosen_now:
            continue
        try:
            values[key] = _find_input(key, recipe, settings, checkpoint)
        except BadInput:
            if not result:
                raise
            values[key] = str(result / within_result)
    overlooked_the_processor = manifest.get("defaults", 1) < 2 and manifest["data"]["has_conversations"]
    if overlooked_the_processor and not recipe.data.chat_template and not source.stored_tokenizer().chat_template:
        values["data.chat_template"] = DEFAULT_TEMPLATE
    return source, values | {"model.name": base}


def rope_scaling_as_trained(recipe: "Recipe", source: "ModelSource") -> dict[str, Any]:
    """Return the `model.rope_scaling` override that reproduces how a run in the old format 1 was trained.

    An override is needed only if the recipe sets RoPE scaling and the base model's config already has RoPE scaling. In
    that case, releases that wrote format 1 discarded the base model's scaling. They treated
    `max_position_embeddings` as the unscaled context length and applied the recipe's scaling to it, although that
    number already included the base model's scaling.
    """
    from launcher.model.configuration import has_own_scaling

    if not recipe.model.rope_scaling or not has_own_scaling(source):
        return {}
    length = source.config().get_text_config().max_position_embeddings
    return {"model.rope_scaling": _stretching_from(length, recipe.model.rope_scaling)}


def images_as_trained(record: dict[str, Any], recipe: "Recipe") -> dict[str, Any]:
    """Return the `data.ignore_columns` override that hides the data's image columns from a run that never read them.

    `record` is the content of the run's run.json. Releases without image support trained on the text of such data.
    """
    from launcher.data.images.columns import image_columns
    from launcher.data.readers import readers_of

    if "data.image_tokens" in record["settings"] or not recipe.data.path:
        return {}
    names = {name for reader in readers_of(recipe) for source, row in reader for name in image_columns(row, source)}
    return {"data.ignore_columns": [*recipe.data.ignore_columns, *sorted(names)]} if names else {}


def _stretching_from(length: int, scaling: dict[str, Any] | None) -> dict[str, Any] | None:
    return scaling and {"original_max_position_embeddings": length} | scaling


def record_of_an_adapter(folder: Path, base: Base) -> ResultRecord:
    """Reconstruct an adapter's training metadata when its folder has no shardfit.json, the file that normally holds it.

    The training settings are inferred from three files: the adapter's model card, the copy of the base model's config
    in `folder`, and the run.json in the parent of `folder`.
    """
    settings: dict[str, Any] = {}
    with suppress(OSError, UnicodeError):
        card = (folder / model_files.MODEL_CARD).read_text(encoding="utf-8")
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
    """Recover the value of `model.rope_scaling` from the content of a config.json."""
    text = config.get("text_config") or config
    rotary = text.get("rope_parameters") or {}
    rotary = rotary.get("full_attention") or rotary
    if rotary.get("rope_type", "default") == "default":
        return None
    stretch = rotary["factor"] if rotary["rope_type"] == "linear" else 1
    length = round((text.get("max_position_embeddings") or text["max_seq_len"]) / stretch)
    return _stretching_from(length, {key: value for key, value in rotary.items() if key != "rope_theta"})


def numbered_run(runs: Iterable[Path], variant: Iterable[str], number: int, pattern: str) -> re.Match[str] | None:
    """Find a sweep's run among folders that are named by their index in the sweep, as in the old format 1.

    `variant` holds the wanted run's sweep overrides, such as "train.seed=2", and `number` is its index in the sweep.
    The regex `pattern` must match a folder's name, and its first group captures the folder's index.

    A folder is chosen if its run.json lists the same overrides as `variant`, or if it lists none and the folder's index
    equals `number`. Return the regex match for the chosen folder, or None.
    """
    for run in sorted(runs):
        with suppress(OSError, ValueError, AttributeError):
            if match := re.fullmatch(pattern, run.name):
                stored = json.loads((run / "run.json").read_bytes()).get("variant")
                is_same_run = sorted(stored) == sorted(variant) if stored else int(match[1]) == number
                if is_same_run:
                    return match
    return None
