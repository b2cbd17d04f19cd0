"""The state of an import: the recipe being built, and which of the other tool's settings have been used so far."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from launcher.errors import BadInput
from launcher.recipe import peers
from launcher.recipe.compose import compose_recipe
from launcher.recipe.files import Dumper
from launcher.recipe.importing.dropped import Dropped, Effect, classify, is_off
from launcher.recipe.interpolation import escape
from launcher.recipe.layers import Setting
from launcher.recipe.metrics import file_and_function
from launcher.recipe.schema import MAYBE_PATH_KEYS, SOURCE_KEYS
from launcher.utils.places import named_templates

# A function that returns the number of GPUs that the imported job ran on.
CountGpus = Callable[[], int]
_ABSENT = object()
_REQUIRED_BY_OBJECTIVE = {"distill": ("objective.teacher",), "grpo": ("objective.reward",)}
_OPTIMIZERS = [("lion", "lion"), (r"adamw?.*8bit", "adamw8bit"), ("adamw", "adamw"), ("sgd", "sgd")]
_SAME_OPTIMIZER = re.compile(
    r"(paged_|decoupled_|optimi_|ao_)?(adamw(_hf|_torch|_apex)?(_fused|_xla|_bnb)?(_8bit|_32bit)?|lionw?(_32bit)?|sgd)"
)


def replicas(count_gpus: CountGpus, sharing: int) -> int:
    """Return the imported job's data-parallel size.

    This is the job's number of GPUs divided by `sharing`, the number of GPUs that worked on each sequence, as under
    tensor or context parallelism.
    """
    gpus = count_gpus()
    if gpus % max(sharing, 1):
        raise BadInput(f"the config shares each sequence among {sharing} GPUs, so it cannot have run on {gpus}.")
    return gpus // max(sharing, 1)


class Conversion:
    def __init__(self, tool: str, settings: dict[str, Any]) -> None:
        self.tool = tool
        self._left = dict(_flat(settings, ""))
        self._original = dict(self._left)
        self._values: dict[str, Any] = {}
        self._origins: dict[str, str] = {}
        self._explained: dict[str, Dropped] = {}
        # Messages for the user about ways in which the recipe differs from the imported job, other than dropped
        # settings.
        self.notes: list[str] = []

    def peek(self, *names: str, default: Any = None) -> Any:
        """Return the value of the first of `names` that the imported config sets, without marking the setting as used.

        If a name is that of a whole section, the section's settings are returned as a dict.
        """
        for name in names:
            inside = {key[len(name) + 1 :]: value for key, value in self._left.items() if key.startswith(f"{name}.")}
            if (value := self._left.get(name, inside or _ABSENT)) is not _ABSENT:
                return value
        return default

    def original(self, name: str) -> Any:
        """Return a setting's value in the imported config, or None. Unlike `peek`, this also works after `take`."""
        return self._original.get(name)

    def take(self, *names: str, default: Any = None) -> Any:
        for name in names:
            if (value := self.peek(name)) is not None:
                self._left = {key: kept for key, kept in self._left.items() if not f"{key}.".startswith(f"{name}.")}
                return value
        return default

    def take_if(self, name: str, *values: Any) -> bool:
        """Return whether the imported setting `name` has one of `values`. If it does, mark the setting as used.

        Callers pass values that describe what shardfit does anyway, such as `nf4` for `quant_type`. A setting with such
        a value needs no recipe key, and should not be reported as dropped.
        """
        if self.peek(name) not in values:
            return False
        self.take(name)
        return True

    def is_on(self, name: str) -> bool:
        return not is_off(self.peek(name))

    def number(self, *names: str, default: float | None = None) -> Any:
        value = self.take(*names, default=default)
        with suppress(TypeError, ValueError, OverflowError):
            if value is None or not isinstance(value, bool):
                return value if value is None else int(float(value)) if float(value).is_integer() else float(value)
        raise BadInput(f"{names[0]} is {value!r:.60} in the {self.tool} settings, and should be a number.")

    def set(self, key: str, value: Any, origin: str = "") -> None:
        if value is not None:
            self._values[key], self._origins[key] = value, origin or key

    def set_null(self, key: str) -> None:
        self._values[key], self._origins[key] = None, key

    def unset(self, key: str) -> None:
        self._values.pop(key, None)

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def carry(self, key: str, *names: str, default: Any = None) -> None:
        self.set(key, self.take(*names, default=default), names[0])

    def carry_number(self, key: str, *names: str, default: float | None = None) -> None:
        self.set(key, self.number(*names, default=default), names[0])

    def lose(self, name: str, value: Any, reason: str) -> None:
        """Record that an imported setting is dropped, and that this changes the trained model.

        `reason` says what shardfit does instead.
        """
        self._explained[name] = Dropped(name, value, Effect.CHANGES, reason)
        self.take(name)

    def ignore(self, name: str, value: Any, reason: str) -> None:
        """Record that an imported setting is dropped, and that this does not change the trained model."""
        self._explained[name] = Dropped(name, value, Effect.HARMLESS, reason)
        self.take(name)

    def ignore_matching(self, pattern: str, reason: str) -> None:
        for name in [name for name in self._left if re.fullmatch(pattern, name)]:
            if not is_off(value := self.take(name)):
                self.ignore(name, value, reason)

    def lose_matching(self, pattern: str, reason: str) -> None:
        for name in [name for name in self._left if re.fullmatch(pattern, name)]:
            if not is_off(value := self.take(name)):
                self.lose(name, value, reason)

    def accept(self, name: str) -> None:
        """Record that an imported setting is carried over, even if an earlier step recorded it as dropped."""
        self._explained.pop(name, None)
        self.take(name)

    def leave(self, section: str, settings: dict[str, Any]) -> None:
        """Add `settings` to the list of imported settings that were not used, so that they are reported to the user.

        Each is listed under the name `<section>.<key>`.
        """
        self._left.update(_flat(settings, f"{section}."))

    def carry_optimizer(self, *names: str, default: str) -> str:
        written = str(self.take(*names, default=default)).lower()
        ours = next((name for pattern, name in _OPTIMIZERS if re.search(pattern, written)), None)
        self.set("optimizer.name", ours)
        if not _SAME_OPTIMIZER.fullmatch(written):
            self.lose(names[0], written, f"{ours or 'adamw'} is used")
        return written

    def carry_schedule(self, name: str, written: str, warmup: float | None) -> None:
        """Set the recipe's learning-rate schedule and warm-up from those of the imported config.

        `written` is the config's scheduler, such as `cosine`. If it is `constant`, the warm-up is set to 0, because
        that scheduler of transformers ignores any warm-up.
        """
        kind = re.match("cosine|linear|constant", written)
        self.set("optimizer.schedule", kind and kind[0])
        self.set("optimizer.warmup", 0 if written == "constant" else warmup or 0)
        if written not in ("cosine", "linear", "constant") and not re.fullmatch(
            r"(cosine|linear|constant)(_decay)?_with_warmup", written
        ):
            self.lose(name, written, f"{kind[0] if kind else 'cosine'} is used")

    def carry_system_prompt(self) -> None:
        self.set("data.system_prompt", self.take(*peers.SYSTEM_PROMPT) or None, peers.SYSTEM_PROMPT[0])

    def carry_template(self, name: str) -> None:
        if (template := self.take(name)) is None:
            return
        if str(template) in named_templates() or re.search(r"\{[{%]|\.(jinja2?|j2)$", str(template)):
            self.set("data.chat_template", template, name)
        else:
            self.lose(name, template, "the model's own is used; data.chat_template takes another")

    def carry_best_step(self) -> None:
        """Import the settings for early stopping and for keeping the best checkpoint, if their metric is the eval loss.

        Call this method after importing the data settings, because it checks whether the recipe has evaluation data.
        """
        is_by_loss = self.peek("metric_for_best_model") in (None, "loss", "eval_loss")
        if is_by_loss and (self.get("data.eval_path") or self.get("data.eval_fraction")):
            self.set("train.patience", self.number(*peers.PATIENCE) or None, peers.PATIENCE[0])
            self.carry("output.keep_best", "load_best_model_at_end")
            self.take("metric_for_best_model")
            if self.peek("greater_is_better") is False:
                self.take("greater_is_better")

    def carry_trackers(self, name: str, asked: list[str]) -> None:
        known = [tracker for tracker in asked if tracker in ("tensorboard", "wandb", "mlflow")]
        self.set("output.trackers", known or None)
        if others := [tracker for tracker in asked if tracker not in (*known, "none")]:
            self.ignore(name, others, "the trackers are tensorboard, wandb and mlflow")

    def comments(self) -> list[str]:
        """Return the comment lines for the top of the recipe, which list how it differs from the imported config.

        Differences that change the trained model come first.
        """
        dropped = [*self._explained.values(), *classify(self._left)]
        groups = {effect: [str(setting) for setting in dropped if setting.effect is effect] for effect in Effect}
        required = ("model.name", "data.path", *_REQUIRED_BY_OBJECTIVE.get(self.get("objective.name"), ()))
        missing = [key for key in required if not self.get(key)]
        notes = [*(f"The recipe has no {key}. Add it." for key in missing), *dict.fromkeys(self.notes)]
        lines = [f"Imported from {self.tool}."]
        for heading, entries in (
            (Effect.CHANGES.value, groups[Effect.CHANGES]),
            (Effect.UNKNOWN.value, groups[Effect.UNKNOWN]),
            ("Done differently here:", notes),
            (Effect.HARMLESS.value, groups[Effect.HARMLESS]),
        ):
            if entries:
                lines += [heading, *(f"  {_one_line(entry)}" for entry in entries)]
        return lines

    def yaml(self, folder: Path | None) -> str:
        """Return the recipe as YAML.

        If `folder` is given, each relative path to an existing file or folder is made relative to `folder`.
        """
        values = {key: _rebased(value, folder) if _is_path(key) else value for key, value in self._values.items()}
        if rewards := values.get("objective.reward"):
            values["objective.reward"] = {_rebased_function(spec, folder): weight for spec, weight in rewards.items()}
        settings = [
            Setting(key, escape(value), f"{self._origins[key]} of {self.tool}") for key, value in values.items()
        ]
        compose_recipe(
            "imported",
            sorted(settings, key=lambda one: one.key not in ("method.name", "objective.name")),
            [],
            is_check=True,
        )
        tree: dict[str, Any] = {
            section: {} for section in ("model", "data", "objective", "method", "train", "optimizer", "output")
        }
        for key, value in values.items():
            tree[key.partition(".")[0]][key.partition(".")[2]] = escape(value)
        heading = "".join(f"# {line}\n" for line in self.comments())
        return heading + yaml.dump(
            {name: keys for name, keys in tree.items() if keys}, Dumper=Dumper, sort_keys=False, allow_unicode=True
        )


def _one_line(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))


def _flat(tree: dict[Any, Any], prefix: str) -> list[tuple[str, Any]]:
    """Flatten nested settings into (dotted key, value) pairs, leaving out any whose value is None."""
    pairs: list[tuple[str, Any]] = []
    for key, value in tree.items():
        if value is not None:
            pairs += (
                _flat(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [(f"{prefix}{key}", value)]
            )
    return pairs


def _is_path(key: str) -> bool:
    return key in (*MAYBE_PATH_KEYS, *SOURCE_KEYS, "data.image_dir")


def _rebased_function(spec: str, folder: Path | None) -> str:
    """Make the file in `file.py:function` relative to `folder`, even if the user has yet to write that file."""
    file, function = file_and_function(spec)
    return f"{os.path.relpath(file, folder)}:{function}" if folder else spec


def _rebased(value: Any, folder: Path | None) -> Any:
    if isinstance(value, list):
        return [_rebased(entry, folder) for entry in value]
    if isinstance(value, dict) and "path" in value:
        return value | {"path": _rebased(value["path"], folder)}
    if folder and isinstance(value, str) and not value.startswith("/") and os.path.exists(value):  # noqa: PTH110
        return os.path.relpath(value, folder)
    return value
