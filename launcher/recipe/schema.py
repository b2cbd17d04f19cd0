"""The types and limits of every recipe key. The defaults are in recipes/defaults.yaml and the group files."""

import re
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_LENGTH_LIMIT = 2**24
MAX_PROMPTS = 20
# What `train.batch_size=auto` gives data of any size but small.
USUAL_BATCH_SIZE = 16
# These hold a source or a list of them: a local path, or a data set on the hub.
SOURCE_KEYS = ("data.path", "data.eval_path")
LOCAL_PATH_KEYS = (*SOURCE_KEYS, "output.dir", "strategy.config", "strategy.device_map")
# These name a local path if one exists, and otherwise something else: a hub repository, or a template's text.
MAYBE_PATH_KEYS = ("model.name", "model.adapter", "data.chat_template", "objective.reference")
STRING_KEYS: tuple[str, ...] = (
    *LOCAL_PATH_KEYS,
    *MAYBE_PATH_KEYS,
    "model.revision",
    "data.split",
    "data.subset",
    "data.date",
)
STRING_KEYS += ("data.system_prompt",)
# Keys outside `strategy` that change how a job is laid out, but not its result.
_LAYOUT_IN_TRAIN = (
    "micro_batch_size",
    "recompute",
    "keep_attention",
    "tile",
    "pair_layers",
    "liger",
    "scan_kernels",
    "compile",
)
LAYOUT_KEYS = (*(f"train.{name}" for name in _LAYOUT_IN_TRAIN), "model.attention")
# How often `output.save_every=auto` saves.
AUTO_SAVE_SECONDS = 30 * 60
# What `optimizer.lr=auto` gives each objective: for a whole model, and for an adapter.
_LEARNING_RATES = {"sft": (2e-5, 2e-4), "dpo": (1e-6, 1e-5), "simpo": (1e-6, 1e-5), "orpo": (8e-6, 5e-5)}


def _lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _expand_k(value: Any) -> Any:
    match = re.fullmatch(r"(\d+)\s*k", value.lower()) if isinstance(value, str) else None
    return int(match[1]) * 1024 if match else value


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) and value != "all-linear" else value


def _format_name(value: Any) -> Any:
    name = re.sub(r"[-/ ]", "_", value.lower()) if isinstance(value, str) else value
    return "messages" if name in ("sharegpt", "openai", "chat") else name


def _iso_date(value: str) -> str:
    try:
        return date.fromisoformat(value).isoformat()
    except ValueError:
        raise ValueError("should be a date such as 2025-01-31") from None


def _as_list(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


Caseless = BeforeValidator(_lowercase)
Numeric = BeforeValidator(_not_boolean)
Auto = Annotated[Literal["auto"], Caseless]
Count = Annotated[int, Field(ge=1, le=2**31), Numeric]
Natural = Annotated[int, Field(ge=0, le=2**32), Numeric]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), Numeric]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Numeric]
Fraction = Annotated[float, Field(ge=0, lt=1), Numeric]
Text = Annotated[str, Field(min_length=1)]
Format = Annotated[
    Literal["auto", "text", "prompt_completion", "alpaca", "messages", "tokens", "preference"],
    BeforeValidator(_format_name),
]
Part = Literal[
    "text", "prompt", "completion", "context", "instruction", "input", "output", "history", "system", "messages",
    "tools", "input_ids", "labels", "attention_mask", "chosen", "rejected", "chosen_input_ids", "chosen_labels",
    "rejected_input_ids", "rejected_labels",
]  # fmt: skip
Columns = dict[Part, Text]
Tracker = Annotated[Literal["tensorboard", "wandb", "mlflow"], Caseless]
TokenRole = Literal["bos_token", "eos_token", "pad_token", "unk_token", "additional_special_tokens", "added_tokens"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ModelSection(Section):
    name: Text
    revision: Text | None
    attention: Annotated[Literal["auto", "flash", "flash3", "flash4", "cudnn", "flex", "torch", "tiled"], Caseless]
    rope_scaling: dict[str, Any] | None
    dropout: Fraction | None
    adapter: Text | None
    special_tokens: dict[TokenRole, Text | list[Text]]


class Source(Section):
    """One entry of a list of sources. What it leaves out comes from the keys of `data`."""

    path: Text
    format: Format | None = None
    columns: Columns = {}
    split: Text | None = None
    subset: Text | None = None
    limit: Count | None = None
    weight: Positive | None = None

    @property
    def is_local(self) -> bool:
        return self.path.startswith("/")


Sources = Text | Annotated[list[Text | Source], Field(min_length=1, max_length=1000)]


class DataSection(Section):
    path: Sources | None
    format: Format
    columns: Columns
    split: Text
    subset: Text | None
    limit: Count | None
    max_length: Annotated[int, Field(ge=2, le=MAX_LENGTH_LIMIT), BeforeValidator(_expand_k)]
    packing: bool
    shuffle: bool
    chat_template: Text | None
    template_args: dict[str, Any]
    system_prompt: Text | None
    train_on: Annotated[Literal["replies", "last", "all"], Caseless]
    date: Annotated[str, AfterValidator(_iso_date)]
    eval_path: Sources | None
    eval_fraction: Fraction

    def sources(self, written: "Sources | None") -> list[Source]:
        """List the sources of `path` or `eval_path`, each complete."""
        shared = {"format": self.format, "columns": self.columns, "split": self.split, "subset": self.subset}
        entries = [written] if isinstance(written, str) else written or []
        own = [{"path": entry} if isinstance(entry, str) else entry.model_dump(exclude_unset=True) for entry in entries]
        return [Source(**shared | entry) for entry in own]

    @model_validator(mode="after")
    def _one_evaluation_source(self) -> Self:
        if self.eval_path and self.eval_fraction:
            raise ValueError("set data.eval_path or data.eval_fraction, not both")
        if any(source.weight for source in self.sources(self.eval_path)):
            raise ValueError("every example of data.eval_path counts once, so its sources take no weight")
        return self

    @property
    def weights(self) -> list[float]:
        """Each source's share of an epoch's examples. It is empty unless one of several has a weight."""
        written = [source.weight for source in self.sources(self.path)]
        total = sum(weight or 1 for weight in written)
        return [round((weight or 1) / total, 12) for weight in written] if any(written) and len(written) > 1 else []


class ObjectiveSection(Section):
    """The defaults here stand in for the keys that the chosen group does not have."""

    name: Literal["sft", "dpo", "simpo", "orpo"]
    beta: Positive = 1
    loss: Annotated[Literal["sigmoid", "hinge", "ipo"], Caseless] = "sigmoid"
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5), Numeric] = 0
    sft_weight: Amount = 0
    reference: Text | None = None
    margin: Amount = 0

    @property
    def takes_pairs(self) -> bool:
        return self.name != "sft"

    @model_validator(mode="after")
    def _smooths_only_the_sigmoid(self) -> Self:
        if self.label_smoothing and self.loss != "sigmoid":
            raise ValueError(f"objective.label_smoothing is for objective.loss=sigmoid, and not {self.loss}")
        return self


class MethodSection(Section):
    """The defaults here stand in for the keys that the chosen group does not have."""

    name: Literal["full", "lora", "qlora"]
    rank: Count = 1
    alpha: Positive = 1
    dropout: Fraction = 0
    targets: Annotated[
        Literal["all-linear"] | Annotated[list[Text], Field(min_length=1)], BeforeValidator(_split_commas)
    ] = "all-linear"
    embeddings: Auto | bool = False
    experts: bool = False
    rslora: bool = False
    dora: bool = False

    @model_validator(mode="after")
    def _no_dropout_on_experts(self) -> Self:
        if self.experts and self.dropout:
            raise ValueError("PEFT cannot load an adapter on experts that has dropout; set method.dropout=0")
        if self.experts and self.dora:
            raise ValueError("PEFT has no DoRA for fused experts; set method.dora=false or method.experts=false")
        return self


class StrategySection(Section):
    """The defaults here stand in for the keys that the chosen group does not have."""

    name: Literal["auto", "ddp", "pipeline", "fsdp", "zero3", "ring", "ulysses"]
    context_parallel: Auto | Count = "auto"
    expert_parallel: Auto | Count = "auto"
    offload: Annotated[Literal["auto", "none", "activations", "optimizer", "all"], Caseless]
    shard: Auto | Count = "auto"
    keep_gathered: Annotated[Literal["auto", "none", "weights", "all"], Caseless] = "auto"
    stages: Auto | Count = "auto"
    device_map: Auto | Text | dict[str, int | str] = "auto"
    config: Text | None = None

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.name in ("ddp", "pipeline") and self.offload in ("optimizer", "all"):
            raise ValueError(
                f"strategy={self.name} offloads only activations; offload={self.offload} needs strategy=fsdp"
            )
        if self.name == "pipeline" and self.context_parallel not in ("auto", 1):
            raise ValueError("strategy=pipeline has no context parallelism; for that, use strategy=ring")
        return self


class TrainSection(Section):
    batch_size: Auto | Count
    micro_batch_size: Auto | Count
    epochs: Positive
    steps: Count | None
    eval_every: Auto | Count
    evals_per_epoch: Count
    patience: Count | None
    seed: Natural
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32", "bf16-pure"], Caseless]
    recompute: Annotated[Literal["auto", "none", "full"], Caseless] | Natural
    keep_attention: Auto | bool
    tile: Auto | bool
    pair_layers: Auto | bool
    liger: Auto | bool
    scan_kernels: Auto | bool
    compile: bool
    clip: Positive | None
    router_loss: Amount


class OptimizerSection(Section):
    name: Annotated[Literal["adamw", "adamw8bit", "lion", "sgd"], Caseless]
    lr: Auto | Amount
    betas: Auto | tuple[Fraction, Fraction]
    eps: Positive
    weight_decay: Amount
    schedule: Annotated[Literal["cosine", "linear", "constant"], Caseless]
    warmup: Amount
    min_lr: Amount

    @property
    def resolved_betas(self) -> tuple[float, float]:
        return self.betas if self.betas != "auto" else (0.9, 0.99) if self.name == "lion" else (0.9, 0.999)

    @model_validator(mode="after")
    def _whole_warmup_steps(self) -> Self:
        if self.warmup > 1 and not self.warmup.is_integer():
            raise ValueError(f"optimizer.warmup={self.warmup} should be a fraction below 1 or a whole number of steps")
        return self


class OutputSection(Section):
    dir: Text
    save_every: Auto | Count
    keep: Count
    keep_best: Auto | bool
    prompts: Annotated[int, Field(ge=0, le=MAX_PROMPTS), Numeric] | Annotated[list[Text], Field(max_length=MAX_PROMPTS)]
    trackers: Annotated[list[Tracker], BeforeValidator(_as_list)]


class Provenance(BaseModel):
    """What a run adds to its recipe: the versions that made it, and the fingerprint of its examples."""

    versions: dict[str, str] = {}
    data: str | None = None


class Recipe(Section):
    """A composed, validated recipe. Make one with `load_recipe`."""

    version: Literal[1]
    model: ModelSection
    data: DataSection
    objective: ObjectiveSection
    method: MethodSection
    strategy: StrategySection
    train: TrainSection
    optimizer: OptimizerSection
    output: OutputSection
    provenance: Provenance | None = Field(exclude=True)
    name: str = Field(exclude=True)
    # The files' settings and the overrides that it was composed from.
    source: tuple[tuple[Any, ...], tuple[str, ...]] = Field(exclude=True)
    # The layout keys as the recipe's files had them, before the command line: what travels to other hardware.
    portable_layout: dict[str, Any] = Field(exclude=True)
    # The overrides that set it apart in a sweep.
    variant: tuple[str, ...] = Field((), exclude=True)

    @property
    def keeps_best(self) -> bool:
        return self.train.patience is not None if self.output.keep_best == "auto" else self.output.keep_best

    @property
    def checkpoints_kept(self) -> int:
        return self.output.keep + self.keeps_best

    @property
    def learning_rate(self) -> float:
        if self.optimizer.lr != "auto":
            return self.optimizer.lr
        usual = _LEARNING_RATES[self.objective.name][self.method.name != "full"]
        return usual / 5 if self.optimizer.name == "lion" else usual

    @property
    def resolved_optimizer(self) -> OptimizerSection:
        """A second moment in bf16 cannot decay by a thousandth: that is less than its rounding."""
        if self.train.precision == "bf16-pure" and self.optimizer.betas == "auto":
            return self.optimizer.model_copy(update={"betas": (0.9, 0.99)})
        return self.optimizer

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.train.precision == "bf16-pure" and self.optimizer.name == "adamw8bit":
            raise ValueError(
                "adamw8bit cannot make up for the rounding of train.precision=bf16-pure; use optimizer.name=adamw, "
                "or train.precision=bf16"
            )
        if self.train.pair_layers is True and self.strategy.offload in ("activations", "all"):
            raise ValueError(
                f"train.pair_layers and strategy.offload={self.strategy.offload} both take layers' inputs off the "
                "device; choose one"
            )
        if self.train.liger is True and self.train.compile:
            raise ValueError("train.liger and train.compile fuse the same operations; choose one")
        if self.optimizer.min_lr > self.learning_rate:
            raise ValueError(
                f"optimizer.min_lr={self.optimizer.min_lr} is above the learning rate {self.learning_rate}"
            )
        if self.model.adapter and self.method.name == "full":
            raise ValueError("model.adapter continues an adapter, so it needs method=lora or qlora")
        return self

    @model_validator(mode="after")
    def _can_judge_its_steps(self) -> Self:
        if self.train.eval_every != "auto" and self.train.evals_per_epoch > 1:
            raise ValueError("set train.eval_every or train.evals_per_epoch, not both")
        asks = "train.patience" if self.train.patience else "output.keep_best" if self.keeps_best else None
        if asks and self.data.path and not (self.data.eval_path or self.data.eval_fraction):
            raise ValueError(f"{asks} goes by the evaluation loss; add data.eval_fraction=0.1 or data.eval_path")
        return self

    @model_validator(mode="after")
    def _suits_the_objective(self) -> Self:
        objective = f"objective={self.objective.name}"
        if self.objective.takes_pairs and (self.model.dropout or self.method.dropout):
            key = "model.dropout" if self.model.dropout else "method.dropout"
            raise ValueError(f"dropout would make the rewards of {objective} noise; set {key}=0")
        if self.objective.takes_pairs and self.data.train_on == "all":
            raise ValueError(f"{objective} compares replies, and not prompts; set data.train_on=replies")
        return self
