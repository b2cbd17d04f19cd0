"""A recipe being made from another tool's settings, and which of those it has used."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from launcher.errors import BadInput
from launcher.places import named_templates
from launcher.recipe import peers
from launcher.recipe.compose import compose_recipe
from launcher.recipe.files import Dumper
from launcher.recipe.layers import Setting
from launcher.recipe.references import escape

# Gives the number of GPUs that the original ran on.
CountGpus = Callable[[], int]
_ABSENT = object()
_SECRET = re.compile(r"(^|[._])(hf_|hub_|auth_)?token$|api_key|password|secret")
_PLANNED = re.compile(
    r"fsdp|deepspeed|checkpointing|flash|attention|attn|bf16|fp16|tf32|precision|micro_?batch|eval_batch|max_memory|"
    r"offload|parallel|init_device|ddp"
)
_OPTIMIZERS = [("lion", "lion"), (r"adamw?.*8bit", "adamw8bit"), ("adamw", "adamw"), ("sgd", "sgd")]
_SAME_OPTIMIZER = re.compile(
    r"(paged_|decoupled_|optimi_|ao_)?(adamw(_hf|_torch|_apex)?(_fused|_xla|_bnb)?(_8bit|_32bit)?|lionw?(_32bit)?|sgd)"
)


class Conversion:
    def __init__(self, tool: str, settings: dict[str, Any]) -> None:
        self.tool = tool
        self._left = dict(_flat(settings, ""))
        self._values: dict[str, Any] = {}
        self._origins: dict[str, str] = {}
        self._reasons: dict[str, str] = {}
        self.notes: list[str] = []

    def peek(self, *names: str, default: Any = None) -> Any:
        """Return the value of the first of these names that is set. A name may stand for a whole section."""
        for name in names:
            inside = {key[len(name) + 1 :]: value for key, value in self._left.items() if key.startswith(f"{name}.")}
            if (value := self._left.get(name, inside or _ABSENT)) is not _ABSENT:
                return value
        return default

    def take(self, *names: str, default: Any = None) -> Any:
        for name in names:
            if (value := self.peek(name)) is not None:
                self._left = {key: kept for key, kept in self._left.items() if not f"{key}.".startswith(f"{name}.")}
                return value
        return default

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
        self._left[name], self._reasons[name] = value, reason

    def carry_optimizer(self, *names: str, default: str) -> str:
        written = str(self.take(*names, default=default)).lower()
        ours = next((name for pattern, name in _OPTIMIZERS if re.search(pattern, written)), None)
        self.set("optimizer.name", ours)
        if not _SAME_OPTIMIZER.fullmatch(written):
            self.lose(names[0], written, f"{ours or 'adamw'} is used")
        return written

    def carry_targets(self, name: str, targets: Any) -> None:
        """Carry over an adapter's modules. Where none are named, PEFT has a few for each family of model."""
        self.set("method.targets", targets, name)
        if not targets:
            self.notes.append(
                "It names no modules to adapt, so PEFT chose some, usually q_proj and v_proj. Here all-linear is "
                "used; method.targets takes others."
            )

    def carry_schedule(self, name: str, written: str, warmup: float | None) -> None:
        """Carry over the schedule. In transformers, plain `constant` has no warm-up whatever is asked."""
        kind = re.match("cosine|linear|constant", written)
        self.set("optimizer.schedule", kind and kind[0])
        self.set("optimizer.warmup", 0 if written == "constant" else warmup or 0)
        if written not in ("cosine", "linear", "constant") and not re.fullmatch(
            r"(cosine|linear|constant)(_decay)?_with_warmup", written
        ):
            self.lose(name, written, f"{kind[0] if kind else 'cosine'} is used")

    def carry_lora_variants(self, section: str = "") -> None:
        for key, names in peers.SWITCHES.items():
            self.carry(key, *(section + name for name in names))

    def carry_system_prompt(self) -> None:
        self.set("data.system_prompt", self.take(*peers.SYSTEM_PROMPT) or None, peers.SYSTEM_PROMPT[0])

    def carry_template(self, name: str) -> None:
        if (template := self.take(name)) is None:
            return
        if str(template) in named_templates():
            self.set("data.chat_template", template, name)
        else:
            self.lose(name, template, "the model's own is used; data.chat_template takes another")

    def carry_best_step(self) -> None:
        """Carry over early stopping and keeping the best step, once the data is, if they go by the evaluation loss."""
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
            self.lose(name, others, "the trackers are tensorboard, wandb and mlflow")

    def not_carried(self) -> list[str]:
        lines = []
        for name, value in self._left.items():
            reason = self._reasons.get(name) or ("the planner decides" if _PLANNED.search(name) else "")
            shown = "(hidden)" if _SECRET.search(name) and isinstance(value, str) else f"{value!r:.80}"
            lines.append(f"{name}: {shown} ({reason})" if reason else f"{name}: {shown}")
        return [" ".join(line.split()) for line in lines]

    def yaml(self, folder: Path | None) -> str:
        """Write the recipe. With `folder`, paths that exist from the working folder are rewritten to start there."""
        values = {key: _rebased(value, folder) if _is_path(key) else value for key, value in self._values.items()}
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
        lost = self.not_carried()
        comments = [f"Imported from {self.tool}.", *self.notes, *(["Not carried over:"] if lost else [])]
        heading = "".join(f"# {line}\n" for line in [*comments, *(f"  {line}" for line in lost)])
        return heading + yaml.dump(
            {name: keys for name, keys in tree.items() if keys}, Dumper=Dumper, sort_keys=False, allow_unicode=True
        )


def _flat(tree: dict[Any, Any], prefix: str) -> list[tuple[str, Any]]:
    """Flatten settings to dotted keys. A key with no value was not set."""
    pairs: list[tuple[str, Any]] = []
    for key, value in tree.items():
        if value is not None:
            pairs += (
                _flat(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [(f"{prefix}{key}", value)]
            )
    return pairs


def _is_path(key: str) -> bool:
    return key in ("model.name", "model.adapter", "objective.reference", "data.path", "data.eval_path")


def _rebased(value: Any, folder: Path | None) -> Any:
    if isinstance(value, list):
        return [_rebased(entry, folder) for entry in value]
    if isinstance(value, dict) and "path" in value:
        return value | {"path": _rebased(value["path"], folder)}
    if folder and isinstance(value, str) and not value.startswith("/") and os.path.exists(value):  # noqa: PTH110
        return os.path.relpath(value, folder)
    return value
