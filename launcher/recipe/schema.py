"""Every recipe key's type, limits and meaning. The defaults are in the YAML files under recipes/.

`python -m scripts.key_reference` generates docs/keys.md from the docstring below each key.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from launcher.errors import BadInput, did_you_mean
from launcher.recipe.metrics import BUILT_IN_METRICS, REWARD, is_code, metric_name, reward_weights
from launcher.recipe.objectives import OBJECTIVES, Needs
from launcher.recipe.values import (
    Amount,
    Auto,
    Caseless,
    Count,
    Fraction,
    Natural,
    Numeric,
    Positive,
    Text,
    as_list,
    as_texts,
    expand_k,
    format_name,
    iso_date,
    lora_targets,
)

COMMAND_LINE = "the command line"
MAX_LENGTH_LIMIT = 2**24
MAX_PROMPTS = 20
# The batch size that `train.batch_size=auto` chooses, unless the data is small.
USUAL_BATCH_SIZE = 16
# With `data.max_length=auto`, raw text is split into pieces of this many tokens, and examples are packed into sequences
# of this many tokens.
USUAL_LENGTH = 2048
# The keys that hold a data source or a list of sources: local paths, or data sets on the Hub.
SOURCE_KEYS = ("data.path", "data.eval_path")
LOCAL_PATH_KEYS = (
    *SOURCE_KEYS,
    "data.image_dir",
    "objective.store",
    "output.dir",
    "strategy.config",
    "strategy.device_map",
)
# Keys whose value is taken as a local path if that path exists. Otherwise the value is a Hub repository or, for
# `data.chat_template`, the template's name or text.
MAYBE_PATH_KEYS = ("model.name", "model.adapter", "data.chat_template", "objective.reference", "objective.teacher")
# The keys that name task metrics. A metric may be a function in a local file, as `file.py:function`.
METRIC_KEYS = ("train.metrics", "train.best_by", "objective.reward")
STRING_KEYS = (
    *LOCAL_PATH_KEYS,
    *MAYBE_PATH_KEYS,
    "model.revision",
    "data.split",
    "data.subset",
    "data.date",
    "data.system_prompt",
    "objective.server",
)
# Keys whose values are text for the model to read. In these values, a `${...}` that names no recipe key is kept as
# literal text.
PROMPT_KEYS = ("data.system_prompt", "data.columns", "data.chat_template", "data.template_args", "output.prompts")
# Keys in the `train` section that affect a run's speed and memory use, but not its result.
_LAYOUT_IN_TRAIN = (
    "micro_batch_size",
    "recompute",
    "keep_attention",
    "tile",
    "pair_layers",
    "liger",
    "triton",
    "scan_kernels",
    "compile",
)
LAYOUT_KEYS = (*(f"train.{name}" for name in _LAYOUT_IN_TRAIN), "model.attention")
# The LoRA keys that are read from the existing adapter's config when `model.adapter` names an adapter to continue.
ADAPTER_KEYS = tuple(f"method.{name}" for name in ("rank", "alpha", "dropout", "targets", "experts", "rslora", "dora"))
# The number of seconds between checkpoints under `output.save_every=auto`.
AUTO_SAVE_SECONDS = 30 * 60


Format = Annotated[
    Literal["auto", "text", "prompt_completion", "alpaca", "messages", "tokens", "preference"],
    BeforeValidator(format_name),
]
Part = Literal[
    "text", "prompt", "completion", "context", "instruction", "input", "output", "history", "system", "messages",
    "tools", "input_ids", "labels", "attention_mask", "chosen", "rejected", "chosen_input_ids", "chosen_labels",
    "rejected_input_ids", "rejected_labels", "images", "label",
]  # fmt: skip
Columns = dict[Part, Text]
Texts = Annotated[list[str], BeforeValidator(as_texts)]
Tracker = Annotated[Literal["tensorboard", "wandb", "mlflow"], Caseless]
TokenRole = Literal["bos_token", "eos_token", "pad_token", "unk_token", "additional_special_tokens", "added_tokens"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ModelSection(Section):
    name: Text
    """A name on the Hub, a folder, or a run. With `model.adapter` it may be left out."""
    revision: Text | None
    """A branch, tag or commit. The run records the commit."""
    attention: Annotated[Literal["auto", "flash", "flash3", "flash4", "cudnn", "flex", "torch", "tiled"], Caseless]
    """The [attention kernel](strategies.md#attention-kernels)."""
    rope_scaling: dict[str, Any] | None
    """For example `{rope_type: yarn, factor: 4}`; see [long context](long-context.md#past-the-trained-length)."""
    dropout: Fraction | None
    """Replaces every dropout rate in the model's config."""
    adapter: Text | None
    """A LoRA or DoRA adapter [to continue](continuing.md): a run, a checkpoint, a folder, or `org/name[@revision]`."""
    other_base: bool
    """Allow `model.adapter`, or an adapter in `objective.reference`, on a base model that it was not trained on."""
    special_tokens: dict[TokenRole, Text | list[Text]]
    """[Tokens to add](models.md#added-tokens): `bos_token`, `eos_token`, `pad_token`, `unk_token`, and the lists
    `additional_special_tokens` and `added_tokens`."""


class Source(Section):
    """One entry in a list of data sources. A key that the entry omits takes its value from the `data` section."""

    path: Text
    format: Format | None = None
    columns: Columns = {}
    drop_rows: dict[Text, Texts] = {}
    ignore_columns: Texts = []
    split: Text | None = None
    subset: Text | None = None
    limit: Count | None = None
    image_dir: Text | None = None
    fetch_images: bool = False
    weight: Positive | None = None

    @property
    def is_local(self) -> bool:
        return self.path.startswith("/")


Sources = Text | Annotated[list[Text | Source], Field(min_length=1, max_length=1000)]


class DataSection(Section):
    path: Sources | None
    """A file, folder, glob or Hub data set, or a list of [sources](data.md#sources), which may have
    [weights](data.md#mixing-sources)."""
    format: Format
    """The examples' [format](data.md#shapes). `auto` detects it from the column names."""
    columns: Columns
    """Which of your columns holds each part of an example, as in `{prompt: Question}`. A template may
    [combine columns](data.md#a-prompt-from-several-columns)."""
    drop_rows: dict[Text, Texts]
    """Leave out the rows in which a column has one of these values, as in `{label: false}`; see
    [other columns](data.md#other-columns)."""
    ignore_columns: Texts
    """Columns to leave unread, even if they look like a rating, a class or media."""
    split: Text
    """The split of a Hub data set or a folder, or the sheet of a workbook."""
    subset: Text | None
    """The subset of a Hub data set."""
    limit: Count | None
    """Read only this many examples."""
    image_dir: Text | None
    """The folder that [images' paths](images.md#data) are relative to. The default is the folder of the data file."""
    fetch_images: bool
    """Download the images that the data gives as URLs."""
    image_tokens: Auto | Count
    """The most tokens that [one image may cost](images.md#the-budget-per-image). `auto` is the processor's limit."""
    max_length: Auto | Annotated[int, Field(ge=2, le=MAX_LENGTH_LIMIT), BeforeValidator(expand_k)]
    """Tokens per sequence, up to 16,777,216. `64k` is 65,536. [`auto`](data.md#length) cuts no conversation."""
    start_each_piece: bool
    """Begin each piece of a long text with the tokenizer's start token, and not only the first."""
    packing: bool
    """Put several examples in a sequence. They never attend to each other."""
    shuffle: bool
    """Shuffle the sequences each epoch."""
    chat_template: Text | None
    """`chatml`, `llama3`, a Jinja file or Jinja text, in place of the model's [template](data.md#chat-templates)."""
    lossy_template: bool
    """Train even if the template leaves a call, reasoning or part of a reply out of many examples."""
    template_args: dict[str, Any]
    """Extra variables for the template."""
    system_prompt: Text | None
    """The [system prompt](data.md#a-default-system-prompt) of each conversation that has none."""
    train_on: Annotated[Literal["replies", "last", "all"], Caseless]
    """What the loss counts in a conversation: each reply, only the last, or every token."""
    date: Annotated[str, AfterValidator(iso_date)]
    """The date that a chat template gets as today's."""
    eval_path: Sources | None
    """Data for evaluation, in the same forms as `data.path`."""
    eval_fraction: Fraction
    """The share of the examples to hold out for evaluation, in place of `data.eval_path`."""
    hold_out: Annotated[Literal["by_content", "by_seed"], Caseless]
    """How [evaluation data is kept apart](data.md#held-out-data). `by_seed` draws rows at random, and trains on those
    that `data.eval_path` repeats."""

    def sources(self, written: "Sources | None") -> list[Source]:
        """Convert the value of `data.path` or `data.eval_path` to a list of `Source`s.

        An option that a source does not set takes its value from this `data` section.
        """
        names = ("format", "columns", "drop_rows", "ignore_columns", "split", "subset", "image_dir", "fetch_images")
        shared = {name: getattr(self, name) for name in names}
        entries = [written] if isinstance(written, str) else written or []
        given = [
            {"path": entry} if isinstance(entry, str) else entry.model_dump(exclude_unset=True) for entry in entries
        ]
        return [Source(**shared | entry) for entry in given]

    def length_limit(self, trained_length: int | None) -> int:
        """Return the number of tokens at which a conversation is truncated.

        `trained_length` is the model's context length.
        """
        return (trained_length or MAX_LENGTH_LIMIT) if self.max_length == "auto" else self.max_length

    def packed_length(self, trained_length: int | None) -> int:
        """Return the length in tokens to which sequences are packed, and into which raw text is split."""
        return min(USUAL_LENGTH, self.length_limit(trained_length)) if self.max_length == "auto" else self.max_length

    @model_validator(mode="after")
    def _one_evaluation_source(self) -> Self:
        if self.eval_path and self.eval_fraction:
            raise ValueError("set data.eval_path or data.eval_fraction, not both")
        if any(source.weight for source in self.sources(self.eval_path)):
            raise ValueError("every example of data.eval_path counts once, so its sources take no weight")
        return self

    @property
    def weights(self) -> list[float]:
        """The fraction of an epoch's examples that comes from each data source.

        The list is empty if there is only one source, or if no source sets a `weight`.
        """
        written = [source.weight for source in self.sources(self.path)]
        total = sum(weight or 1 for weight in written)
        return [round((weight or 1) / total, 12) for weight in written] if any(written) and len(written) > 1 else []


def _checked_metric(spec: str) -> str:
    try:
        metric_name(spec)
    except BadInput as error:
        raise ValueError(str(error).removesuffix(".")) from None
    return spec


RewardWeights = Annotated[
    dict[Annotated[Text, AfterValidator(_checked_metric)], Annotated[float, Field(allow_inf_nan=False), Numeric]],
    BeforeValidator(reward_weights),
]


class ObjectiveSection(Section):
    """The recipe's `objective` section.

    Each objective's default values are in `OBJECTIVES`. The Python defaults below are only placeholders, for the fields
    that the chosen objective does not use.
    """

    name: Annotated[str, Field(json_schema_extra={"enum": [*OBJECTIVES]})]
    """Supervised fine-tuning, a kind of [preference tuning](preference.md#objectives), [KTO](feedback.md),
    [distillation](distillation.md) or [GRPO](rewards.md)."""
    beta: Positive = 1
    """The scale of the rewards."""
    desirable_weight: Positive = 1
    """The weight of a desirable reply's loss in KTO."""
    undesirable_weight: Positive = 1
    """The weight of an undesirable reply's loss in KTO."""
    loss: Annotated[Literal["sigmoid", "hinge", "ipo"], Caseless] = "sigmoid"
    """DPO's loss, as in TRL."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5), Numeric] = 0
    """The assumed probability that a pair's chosen and rejected replies are swapped."""
    sft_weight: Amount = 0
    """The weight of an added cross-entropy loss: on the chosen reply in DPO, and on the targets in distillation."""
    reference: Text | None = None
    """The reference model or adapter. The default is the model as it is before the first step."""
    margin: Amount = 0
    """The margin of rewards that SimPO aims for."""
    teacher: Text | None = None
    """The model to learn from, which has the same tokens: a run, a folder, an adapter, or `org/name[@revision]`."""
    divergence: Annotated[Literal["forward", "reverse"], Caseless] = "forward"
    """`forward` is KL(teacher ‖ student), and `reverse` is KL(student ‖ teacher)."""
    temperature: Positive = 1
    """What the logits are divided by."""
    teacher_strategy: Literal["auto", "ddp", "pipeline", "fsdp", "ring", "ulysses"] = "auto"
    """How the devices divide [the teacher's pass](distillation.md#the-teachers-pass)."""
    store: Text | None = None
    """The folder for the [teacher's hidden states](distillation.md#the-store). The default is `teacher-states`, beside
    the run folder."""
    reward: RewardWeights = {}
    """What scores a sampled reply: a task metric, a list of them, or a mapping from metric to weight. Each is a
    built-in metric's name, or `file.py:function`."""
    group_size: Annotated[int, Field(ge=2, le=4096), Numeric] = 2
    """How many replies are sampled for each prompt."""
    max_new_tokens: Annotated[int, Field(ge=1, le=MAX_LENGTH_LIMIT), Numeric, BeforeValidator(expand_k)] = 1
    """The most tokens in a sampled reply. `32k` is 32,768."""
    server: Text | None = None
    """The URL of a vLLM server that samples the replies, in place of the job's own devices."""

    def __hash__(self) -> int:
        """The planner caches its traces by objective. pydantic's own hash fails on the dict in `reward`."""
        return hash(self.model_dump_json())

    @property
    def needs(self) -> Needs:
        return OBJECTIVES[self.name].needs

    @model_validator(mode="after")
    def _smooths_only_the_sigmoid(self) -> Self:
        if self.label_smoothing and self.loss != "sigmoid":
            raise ValueError(f"objective.label_smoothing is for objective.loss=sigmoid, and not {self.loss}")
        return self


class MethodSection(Section):
    """The recipe's `method` section.

    Each method's default values are in recipes/method/. The Python defaults below are only placeholders, for the fields
    that the chosen method does not use.
    """

    name: Literal["full", "lora", "qlora"]
    """Train every weight, an adapter, or an adapter on a base [in 4 bits](models.md#qlora)."""
    vision: Annotated[Literal["frozen", "projector", "all"], Caseless]
    """[What trains](images.md#what-trains) besides the language model: nothing, the projector, or the whole tower."""
    rank: Count = 1
    """LoRA's rank."""
    alpha: Positive = 1
    """LoRA's update is scaled by `alpha / rank`."""
    dropout: Fraction = 0
    """The dropout rate on the adapter's input."""
    targets: Annotated[Text | Annotated[list[Text], Field(min_length=1)], BeforeValidator(lora_targets)] = "all-linear"
    """The modules to adapt: a list of names, or a regular expression for their whole names, as in PEFT. `all-linear` is
    every linear module in the layers, except routers."""
    embeddings: Auto | bool = False
    """Also train the embeddings and the output head. `auto` does so if a token other than padding is added, or if the
    data trains on a token that the model [never learnt](models.md#added-tokens)."""
    experts: bool = False
    """Also adapt a [mixture's](mixtures.md#adapting-the-experts) routed experts."""
    rslora: bool = False
    """Scale by `alpha` over the rank's square root; see [rsLoRA and DoRA](models.md#rslora-and-dora)."""
    dora: bool = False
    """Use DoRA, which also trains the magnitude of each row of an adapted weight."""

    @model_validator(mode="after")
    def _no_dropout_on_experts(self) -> Self:
        if self.experts and self.dropout:
            raise ValueError("PEFT cannot load an adapter on experts that has dropout; set method.dropout=0")
        if self.experts and self.dora:
            raise ValueError("PEFT has no DoRA for fused experts; set method.dora=false or method.experts=false")
        return self


class StrategySection(Section):
    """The recipe's `strategy` section.

    Each strategy's default values are in recipes/strategy/. The Python defaults below are only placeholders, for the
    fields that the chosen strategy does not use.
    """

    name: Literal["auto", "ddp", "pipeline", "fsdp", "zero3", "ring", "ulysses"]
    """How the devices [divide the work](concepts.md#strategies)."""
    context_parallel: Auto | Count = "auto"
    """How many devices share each sequence."""
    expert_parallel: Auto | Count = "auto"
    """How many devices [divide a mixture's experts](mixtures.md#spreading-the-experts)."""
    offload: Annotated[Literal["auto", "none", "activations", "optimizer", "all"], Caseless]
    """What to keep [in host memory](strategies.md#offload)."""
    shard: Auto | Count = "auto"
    """Shard the weights within groups of this many devices."""
    keep_gathered: Annotated[Literal["auto", "none", "weights", "all"], Caseless] = "auto"
    """What stays unsharded [between a step's micro-batches](strategies.md#gradient-accumulation)."""
    stages: Auto | Count = "auto"
    """The number of pipeline stages."""
    device_map: Auto | Text | dict[str, int | str] = "auto"
    """Each layer's device: [a map](strategies.md#pipelines), or a file of one."""
    config: Text | None = None
    """A [DeepSpeed](strategies.md#zero-3) JSON file."""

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
    """Sequences per optimizer step, over all devices, or prompts for GRPO. [`auto`](data.md#small-data) gives small
    data enough steps."""
    micro_batch_size: Auto | Count
    """Sequences per micro-batch on a device."""
    epochs: Positive
    """Passes over the data. An epoch's last step may be short; no sequence is dropped or repeated."""
    steps: Count | None
    """The number of optimizer steps, in place of `train.epochs`."""
    eval_every: Auto | Count
    """Steps between evaluations. `auto` goes by `train.evals_per_epoch`. The last step is always evaluated."""
    evals_per_epoch: Count
    """Evaluations in each epoch, evenly spaced."""
    metrics: Annotated[list[Annotated[Text, AfterValidator(_checked_metric)]], BeforeValidator(as_list)]
    """Task metrics to measure at each evaluation, on greedy replies to the held-out prompts. Each is a built-in
    metric's name, or `file.py:function`."""
    max_new_tokens: Count
    """The most tokens in a reply that `train.metrics` scores. For GRPO, the default is `objective.max_new_tokens`."""
    best_by: Text
    """What picks [the best step](judging.md#keep-the-best-step): `loss`, or a task metric by its name or its
    `file.py:function`. The metric is measured even if `train.metrics` does not list it. GRPO also takes `reward`."""
    patience: Count | None
    """[Stop early](judging.md#keep-the-best-step) after this many evaluations in a row that are no better by
    `train.best_by`."""
    seed: Natural
    """Seeds the order of sequences, a new adapter's weights, and dropout."""
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32", "bf16-pure"], Caseless]
    """`auto` is `bf16` from compute capability 8.0, `fp16` with loss scaling below it, and `fp32` on the CPU. The
    oldest card decides. Trainable weights and optimizer state stay in fp32, except under
    [`bf16-pure`](speed.md#pure-bf16)."""
    recompute: Annotated[Literal["auto", "none", "full"], Caseless] | Natural
    """Activation checkpointing. A number is how many of the first layers get it."""
    keep_attention: Auto | bool
    """Keep attention's output under activation checkpointing, so that it is not recomputed; see
    [long context](long-context.md)."""
    tile: Auto | bool
    """Run feed-forward blocks on a slice of the tokens at a time, to save memory."""
    pair_layers: Auto | bool
    """Apply activation checkpointing to pairs of layers, so that only every second layer's input is kept."""
    liger: Auto | bool
    """Use Liger's [fused kernels](speed.md#fused-kernels)."""
    triton: Auto | bool
    """Use shardfit's own [Triton kernels](speed.md#fused-kernels)."""
    scan_kernels: Auto | bool
    """Run a [hybrid model's](models.md#hybrids) recurrent layers on their authors' fused kernels."""
    compile: bool
    """Run the layers through `torch.compile`."""
    clip: Positive | None
    """The largest gradient norm. `null` turns clipping off."""
    router_loss: Amount
    """The weight of a mixture's [load-balancing](mixtures.md#load-balancing) loss."""

    @field_validator("best_by")
    @classmethod
    def _names_a_measure(cls, best_by: str, fields: ValidationInfo) -> str:
        listed = [metric_name(spec) for spec in fields.data.get("metrics", [])]
        if best_by in ("loss", REWARD, *listed) or "metrics" not in fields.data:
            return best_by
        if is_code(best_by) or best_by.endswith(".py"):
            return _checked_metric(best_by)
        if best_by not in BUILT_IN_METRICS:
            hint = did_you_mean(best_by, list(dict.fromkeys(["loss", *listed, *BUILT_IN_METRICS])))
            raise ValueError(f"is neither loss nor a metric. {hint} For your own, write file.py:function")
        return best_by

    @property
    def best_metric(self) -> str | None:
        """The name of the task metric that picks the best step, or None if the evaluation loss picks it."""
        return None if self.best_by == "loss" else self.best_by.rpartition(":")[2]

    @property
    def measured_metrics(self) -> list[str]:
        """The task metrics that each evaluation measures: `train.metrics`, and the one that `train.best_by` adds."""
        is_listed = self.best_by in ("loss", REWARD, *self.metrics, *map(metric_name, self.metrics))
        return list(dict.fromkeys(self.metrics if is_listed else [*self.metrics, self.best_by]))


class OptimizerSection(Section):
    name: Annotated[Literal["adamw", "adamw8bit", "lion", "sgd"], Caseless]
    """`sgd` has no momentum. `adamw8bit` keeps fp32 state outside the layers, where rare tokens would otherwise take
    huge steps."""
    lr: Auto | Amount
    """`auto` is 2e-5 for `full` and 2e-4 for adapters, and [less](preference.md#objectives) for pairs; a fifth of that
    with Lion."""
    betas: Auto | tuple[Fraction, Fraction]
    """`auto` is [0.9, 0.999], or [0.9, 0.99] with Lion or `bf16-pure`."""
    eps: Positive
    """AdamW's epsilon."""
    weight_decay: Amount
    """Applied to matrices, and not to biases or norms."""
    schedule: Annotated[Literal["cosine", "linear", "constant"], Caseless]
    """How the learning rate falls after the warm-up."""
    warmup: Amount
    """The learning rate's warm-up: a fraction of the run if below 1, and otherwise a number of steps."""
    min_lr: Amount
    """The learning rate at the end of the schedule."""

    @property
    def resolved_betas(self) -> tuple[float, float]:
        if self.betas != "auto":
            return self.betas
        return (0.9, 0.99) if self.name == "lion" else (0.9, 0.999)

    @model_validator(mode="after")
    def _whole_warmup_steps(self) -> Self:
        if self.warmup > 1 and not self.warmup.is_integer():
            raise ValueError(f"optimizer.warmup={self.warmup} should be a fraction below 1 or a whole number of steps")
        return self


class OutputSection(Section):
    dir: Text
    """The [run folder](runs.md#the-run-folder)."""
    save_every: Auto | Count
    """Steps between [checkpoints](checkpoints.md). `auto` is 30 minutes."""
    keep: Count
    """How many of the newest checkpoints to keep."""
    keep_best: Auto | bool
    """Also keep the checkpoint that is best by `train.best_by`, and make it the result. `auto` does so if
    `train.patience` is set, or if `train.best_by` names a task metric."""
    prompts: Annotated[int, Field(ge=0, le=MAX_PROMPTS), Numeric] | Annotated[list[Text], Field(max_length=MAX_PROMPTS)]
    """Up to 20 prompts to [answer before and after](judging.md#replies-in-the-report): a list, or how many to take from
    the data."""
    trackers: Annotated[list[Tracker], BeforeValidator(as_list)]
    """Where else to send the metrics; see [trackers](runs.md#trackers)."""


class Provenance(BaseModel):
    """What a run records in its saved recipe: the library versions, and a hash of the training examples."""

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
    # What the recipe was composed from: the settings from its files, and the overrides from the command line.
    source: tuple[tuple[Any, ...], tuple[Any, ...]] = Field(exclude=True)
    # Maps each explicitly given key to its `Setting`, which records the value's origin, such as the command line.
    written: dict[str, Any] = Field(exclude=True)
    # The strategy and the speed and memory settings, such as `train.micro_batch_size`, as the recipe's files give them.
    # A run writes these settings into its saved recipe, which should also work on other hardware. Command-line
    # overrides are left out, because an override may suit only the current hardware.
    portable_layout: dict[str, Any] = Field(exclude=True)
    # The overrides that distinguish this run from the others in a sweep.
    variant: tuple[str, ...] = Field((), exclude=True)

    def is_overridden(self, key: str) -> bool:
        """Return whether the command line set a key."""
        return key in self.written and self.written[key].origin == COMMAND_LINE

    @property
    def expects_images(self) -> bool:
        return self.data.image_tokens != "auto" or self.method.vision != "frozen"

    @property
    def measures_reward(self) -> bool:
        """Whether each evaluation measures GRPO's reward on held-out prompts. GRPO has no other held-out loss."""
        return self.objective.needs.samples_replies and bool(self.data.eval_path or self.data.eval_fraction)

    @property
    def scores_held_out_replies(self) -> bool:
        return self.measures_reward or bool(self.train.measured_metrics)

    @property
    def keeps_best(self) -> bool:
        if self.output.keep_best != "auto":
            return self.output.keep_best
        return self.train.patience is not None or self.train.best_metric is not None

    @property
    def key_that_picks_a_step(self) -> str | None:
        """The key that makes the run stop early or keep its best step, for messages. None if the run does neither."""
        if self.train.patience:
            return "train.patience"
        if not self.keeps_best:
            return None
        return "train.best_by" if self.output.keep_best == "auto" else "output.keep_best"

    @property
    def checkpoints_kept(self) -> int:
        return self.output.keep + self.keeps_best

    @property
    def learning_rate(self) -> float:
        if self.optimizer.lr != "auto":
            return self.optimizer.lr
        objective = OBJECTIVES[self.objective.name]
        usual = objective.full_learning_rate if self.method.name == "full" else objective.adapter_learning_rate
        return usual / 5 if self.optimizer.name == "lion" else usual

    @property
    def resolved_optimizer(self) -> OptimizerSection:
        """The optimizer's settings, with the default beta2 lowered to 0.99 under `train.precision=bf16-pure`.

        In bf16, multiplying by 0.999 rounds back to the same value, so Adam's second moment would never decay.
        """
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
            raise ValueError(
                "model.adapter continues an adapter, so it needs method=lora or qlora. To train all weights, merge it "
                "with `shardfit export --merge`, and give that as model.name"
            )
        return self

    @model_validator(mode="after")
    def _can_judge_its_steps(self) -> Self:
        if self.train.eval_every != "auto" and self.train.evals_per_epoch > 1:
            raise ValueError("set train.eval_every or train.evals_per_epoch, not both")
        if self.data.eval_path or self.data.eval_fraction or not self.data.path:
            return self
        advice = "add data.eval_fraction=0.1 or data.eval_path"
        if self.train.measured_metrics or self.train.best_metric:
            key = "train.metrics" if self.train.metrics else "train.best_by"
            raise ValueError(f"{key} scores replies to held-out examples, and there are none; {advice}")
        if self.key_that_picks_a_step:
            raise ValueError(f"{self.key_that_picks_a_step} goes by the evaluation loss; {advice}")
        return self

    @model_validator(mode="after")
    def _suits_the_objective(self) -> Self:
        objective = f"objective={self.objective.name}"
        if self.objective.needs.compares_replies and (self.model.dropout or self.method.dropout):
            key = "model.dropout" if self.model.dropout else "method.dropout"
            raise ValueError(f"dropout would make the rewards of {objective} noise; set {key}=0")
        if self.objective.needs.compares_replies and self.data.train_on == "all":
            raise ValueError(f"{objective} compares replies, and not prompts; set data.train_on=replies")
        is_a_listed_metric = REWARD in map(metric_name, self.train.metrics)
        if self.train.best_by == REWARD and not (self.objective.needs.samples_replies or is_a_listed_metric):
            raise ValueError(f"train.best_by=reward is for objective=grpo. With {objective}, name a metric or loss")
        if self.objective.needs.samples_replies and REWARD in map(metric_name, self.train.measured_metrics):
            raise ValueError(f"{objective} already reports `reward`; rename the function of that name in train.metrics")
        if self.objective.needs.samples_replies and self.train.router_loss:
            raise ValueError(
                f"with {objective}, how often a prompt is routed depends on the layout, and so would the "
                "load-balancing loss; set train.router_loss=0"
            )
        if self.objective.reward and not any(self.objective.reward.values()):
            raise ValueError("every weight in objective.reward is 0, so there is nothing to learn from")
        return self
