"""From a recipe and hardware to a plan, or to a refusal that says why. `fixes` adds what to do about it."""

import math
from dataclasses import replace
from functools import cache, cached_property
from importlib.util import find_spec

from launcher.errors import BadInput, Refusal
from launcher.hardware.devices import Hardware, choose_precision
from launcher.layout import Alternative, Choice, DevicePlan, Layout, Plan
from launcher.model.adapters import peft_would_misread
from launcher.model.blueprint import Blueprint
from launcher.model.configuration import rotary_follows_length, rotary_reach
from launcher.planning.costs import Costs
from launcher.planning.deepspeed_config import asked_offload, deepspeed_config, read_user_config
from launcher.planning.device_map import check_stages_used, cuts_of, map_of, read_device_map
from launcher.planning.kernels import choose_attention, choose_liger
from launcher.planning.layouts import allowed_layouts
from launcher.planning.search import COMFORTABLE, Freedom, Option, Search
from launcher.planning.workload import Workload
from launcher.recipe.schema import Recipe
from launcher.units import counted, format_bytes, format_seconds

# A simpler strategy is kept unless a later one is estimated to be this much faster.
_WORTH_SWITCHING = 0.97


class Planner:
    """For one model. It keeps what it has traced, so that trying another recipe or machine is quick."""

    def __init__(self, blueprint: Blueprint, workload: Workload | None = None) -> None:
        self.blueprint = blueprint
        self.workload = workload
        # Set once the ranks have chosen their attention kernel.
        self.kernel: str | None = None
        self.costs = cache(Costs)

    def question(self, recipe: Recipe, hardware: Hardware) -> "Question":
        """Raises every refusal that does not depend on memory."""
        workload, length = self.workload, recipe.data.max_length
        if workload is None or workload.longest[0] > length:
            workload = Workload.of_length(length, workload.rows if workload else None)
        return Question(self, recipe, hardware, workload)


class Question:
    def __init__(self, planner: Planner, recipe: Recipe, hardware: Hardware, workload: Workload) -> None:
        self._planner, self.recipe, self.hardware, self._workload = planner, recipe, hardware, workload
        self._blueprint = planner.blueprint.for_method(recipe)
        self._traits = traits = self._blueprint.traits
        self._config = self._blueprint.config()
        if recipe.strategy.name == "zero3" and hardware.is_real and find_spec("deepspeed") is None:
            raise BadInput("strategy=zero3 needs DeepSpeed: pip install deepspeed")
        self._deepspeed = read_user_config(recipe)
        rows = min(recipe.train.batch_size, workload.rows or recipe.train.batch_size)
        self.layouts, self._refused = allowed_layouts(recipe.strategy, traits, hardware, rows)
        refusals = []
        for check in (self._check_model, self._check_layout_files):
            try:
                check()
            except Refusal as refusal:
                refusals.append(refusal)
        refusals += list(self._refused.values())[:1] * (not self.layouts)
        if refusals:
            raise min(refusals, key=Refusal.precedence)

    def _check_model(self) -> None:
        recipe, traits = self.recipe, self._traits
        self._precision = choose_precision(recipe.train.precision, self.hardware)
        self._kernels, self._kernel_notes = choose_attention(
            recipe.model.attention, traits, self.hardware, self._precision
        )
        self._kernel = self._planner.kernel or self._kernels[0]
        self._liger = choose_liger(recipe.train, self._blueprint, self.hardware)
        if self._precision == "bf16-pure" and recipe.strategy.name == "zero3":
            is_offloaded = (asked_offload(self._deepspeed) or recipe.strategy.offload) in ("optimizer", "all")
            if recipe.method.name != "full" or is_offloaded:
                message = "DeepSpeed trains in bf16-pure only with method=full and its optimizer on the device."
                raise Refusal("unsupported", message)
        limit, length = traits.position_limit, recipe.data.max_length
        if limit and length > limit:
            message = f"this model's position table ends at {limit:,}, below data.max_length={length}."
            raise Refusal("unsupported", message)
        if traits.cannot_pack and recipe.train.micro_batch_size not in ("auto", 1):
            raise Refusal("unsupported", f"this model takes one document per pass, because {traits.cannot_pack}.")
        if rotary_follows_length(self._config) and recipe.train.micro_batch_size not in ("auto", 1):
            raise Refusal(
                "unsupported", "this model scales its positions by each row's length, so rows cannot share a pass."
            )
        has_dropout = any(site.dropout for site in traits.attention.values())
        self._keep_attention = _to_try(
            "keep_attention",
            recipe.train.keep_attention,
            traits.cannot_pack or ("its attention has dropout" if has_dropout else None),
        )
        counting = "train.router_loss counts a pass's tokens together" if recipe.train.router_loss else None
        self._tile = _to_try("tile", recipe.train.tile, traits.cannot_split or counting)
        if recipe.strategy.name == "zero3" and recipe.train.pair_layers is True:
            raise Refusal("unsupported", "train.pair_layers=true runs layers in an order that DeepSpeed cannot gather.")
        pairs = False if recipe.strategy.name == "zero3" else recipe.train.pair_layers
        self._pair_layers = _to_try("pair_layers", pairs, traits.cannot_stage or counting)
        if isinstance(recipe.train.recompute, int) and recipe.train.recompute > traits.layers:
            raise BadInput(f"train.recompute={recipe.train.recompute} is more than the model's {traits.layers} layers.")
        if recipe.strategy.offload == "activations" and recipe.train.recompute in ("none", 0):
            raise BadInput(
                "strategy.offload=activations moves the inputs of recomputed layers. Use train.recompute=auto."
            )

    def _check_layout_files(self) -> None:
        settings, count = self.recipe.strategy, len(self.hardware.devices)
        self._cuts = None
        if settings.device_map != "auto":
            self._cuts = cuts_of(read_device_map(settings.device_map), self._blueprint.published(), self._traits.flow)
            check_stages_used(self._cuts, count if settings.stages == "auto" else settings.stages)
        if (stage := self._deepspeed.get("zero_optimization.stage", 3)) != 3:
            message = (
                f"{settings.config} sets ZeRO stage {stage}, which keeps a whole copy of the weights on each device."
            )
            raise Refusal("replicates", message)

    @cached_property
    def search(self) -> Search:
        recipe, hardware = self.recipe, self.hardware
        offloads: tuple[str, ...] = (recipe.strategy.offload,)
        if recipe.strategy.offload == "auto":
            # A CPU rank's memory is the host's already.
            may_offload = hardware.on_gpus and hardware.host_bytes is not None
            asked = asked_offload(self._deepspeed)
            kinds = 2 if (recipe.strategy.name, self._precision) == ("zero3", "bf16-pure") else 4
            offloads = (asked,) if asked else ("none", "activations", "optimizer", "all")[: kinds if may_offload else 1]
        size = 1 if rotary_follows_length(self._config) or self._kernel == "stock" else recipe.train.micro_batch_size
        recompute = recipe.train.recompute
        layers = (
            {"auto": None, "none": 0, "full": self._traits.layers}[recompute]
            if isinstance(recompute, str)
            else recompute
        )
        kept = recipe.strategy.keep_gathered
        freedom = Freedom(
            offloads,
            None if size == "auto" else int(size),
            layers,
            self._cuts,
            self._keep_attention,
            self._tile,
            self._pair_layers,
            ("none", "weights", "all") if kept == "auto" else (kept,),
        )
        costs = self._planner.costs(self._blueprint, self._precision, self._kernel, hardware.on_gpus, self._liger)
        return Search(recipe, costs, hardware, self._workload, freedom)

    @cached_property
    def options(self) -> list[Option]:
        options: list[Option] = []
        for strategy, layout in self.layouts:
            # Splitting rows further only adds transfers, once a strategy fits comfortably with far less.
            is_needless = any(
                (other.choice.strategy, other.choice.layout.shard) == (strategy, layout.shard)
                and other.fullness <= COMFORTABLE
                and other.fits
                and 1 < other.choice.layout.context <= layout.context // 4
                for other in options
            )
            if not is_needless:
                options.append(self.search.best(strategy, layout))
        return options

    @cached_property
    def best(self) -> Option:
        """The fastest that fits, or else the nearest miss."""
        best = min(self.options, key=lambda option: max(option.fullness, option.host_fullness))
        if not best.fits:
            return best
        best = self.options[0]
        for option in self.options:
            if _weighed(option) < _WORTH_SWITCHING * _weighed(best):
                best = option
        return best

    def keep(self, choice: Choice) -> None:
        """Make this the best while it is allowed and fits, because only the same layout resumes bit for bit."""
        if (choice.strategy, choice.layout) in self.layouts and (option := self.search.again(choice)):
            self.best = option

    def any_fit(self) -> bool:
        """Quicker than finding the best."""
        return any(self.search.can_fit(strategy, layout) for strategy, layout in self.layouts)

    def plan(self, steps: int | None = None) -> Plan:
        """Of `best`, whether or not it fits."""
        option = self.best if self.best.fits else self.search.timed(self.best)
        choice, census, hardware = option.choice, self.search.costs.census, self.hardware
        needs = [option.needs[choice.layout.stage(rank)] for rank in range(len(hardware.devices))]
        plan = Plan(
            strategy=choice.strategy,
            layout=choice.layout,
            device_type=hardware.devices[0].type,
            precision=self._precision,
            attention=self._kernel,
            recompute=choice.recompute,
            keep_attention=choice.keep_attention,
            tile=choice.tile,
            pair_layers=choice.pair_layers,
            keep_gathered=choice.keep_gathered,
            liger=self._liger,
            compile=self.recipe.train.compile,
            offload=choice.offload,
            batch_size=self.recipe.train.batch_size,
            micro_batch_size=choice.micro_batch_size,
            micro_batches=self.search.passes(choice),
            longest_row=self._workload.longest[0],
            parameters=census.parameters,
            trainable_parameters=census.trainable,
            cuts=choice.cuts,
            devices=tuple(
                DevicePlan(
                    rank,
                    device.name,
                    device.memory_bytes,
                    need.peak,
                    need.weights,
                    need.gradients,
                    need.optimizer,
                    need.activations,
                    need.overhead,
                )
                for rank, (device, need) in enumerate(zip(hardware.devices, needs, strict=True))
            ),
            host_bytes=option.host_bytes,
            host_capacity_bytes=hardware.host_bytes,
            step_seconds=option.seconds,
            steps=steps or self.recipe.train.steps,
            max_context=self.search.longest_row(self.layouts),
            alternatives=self._alternatives(),
            notes=(*self._notes(choice), *self._kernel_notes, *hardware.notes),
            attention_candidates=tuple(self._kernels),
            micro_batch_tokens=self.search.tokens_per_rank(choice),
        )
        if choice.strategy == "pipeline":
            return replace(plan, device_map=map_of(choice.cuts, self._blueprint.published(), self._traits.flow))
        if choice.strategy == "zero3":
            largest_layer = max(sum(layer.elements) for layer in census.layers)
            return replace(plan, deepspeed=deepspeed_config(self.recipe, plan, self._deepspeed, largest_layer))
        return plan

    def _alternatives(self) -> tuple[Alternative, ...]:
        """The best of each strategy that was not chosen."""
        best, found = self.best, {}
        for option in sorted(self.options, key=lambda option: (option.seconds, option.fullness)):
            strategy = option.choice.strategy
            if (
                strategy in found
                or (strategy, option.choice.layout) == (best.choice.strategy, best.choice.layout)
                or (strategy == best.choice.strategy and self.recipe.strategy.name == "auto")
            ):
                continue
            if option.fits:
                reason = f"fits, and takes about {format_seconds(option.seconds)} a step"
            elif option.fullness > 1:
                reason = f"needs {format_bytes(max(need.total for need in option.needs))} per {self.hardware.noun}"
            else:
                reason = f"needs {format_bytes(option.host_bytes)} of host memory"
            found[strategy] = Alternative(layout_overrides(strategy, option.choice.layout), reason)
        refused = [
            Alternative((f"strategy={name}",), why.message.removesuffix(".")) for name, why in self._refused.items()
        ]
        return (*found.values(), *refused)

    def _notes(self, choice: Choice) -> list[str]:
        notes, blueprint, costs = [], self._blueprint, self.search.costs
        if choice.strategy == "ddp" and choice.layout.data > 1:
            notes.append("Data parallelism adds speed and no room: each device holds a whole copy of the model.")
        if reason := self._traits.cannot_pack:
            notes.append(f"This model runs its own attention, a document at a time, because {reason}.")
        reach, length = rotary_reach(self._config), self._workload.longest_document
        if reach and length > reach:
            option = f"'model.rope_scaling={{rope_type:yarn,factor:{math.ceil(length / reach)}}}'"
            notes.append(
                f"Warning: rows of {length:,} tokens are past the {reach:,} that this model knows. Consider {option}."
            )
        if blueprint.adapter and blueprint.changes_config():
            notes.append("The base model's rotary settings are changed: load it with the config in model/base_config.")
        if blueprint.adapter and peft_would_misread(blueprint.published(), blueprint.adapter):
            notes.append("Warning: load this mixture's adapter with PEFT 0.22 or later, or use `export --merge`.")
        optimizer = self.recipe.resolved_optimizer
        if self._precision == "bf16-pure" and optimizer.name == "adamw" and optimizer.resolved_betas[1] > 0.995:
            notes.append(
                "Warning: in bf16, a second moment with a beta above 0.995 never decays. Use optimizer.betas=auto."
            )
        if self.recipe.train.compile:
            notes.append(
                "Memory and time are those of layers that are not compiled; the first step also compiles them."
            )
        if costs.trace_failure:
            notes.append(
                f"Warning: activations are a rough guess, because tracing this model failed: {costs.trace_failure}"
            )
        return notes

    def memory_refusal(self) -> Refusal:
        """For a question whose best does not fit."""
        hardware, settings, option = self.hardware, self.recipe.strategy, self.best
        count, noun = len(hardware.devices), hardware.noun
        plan = self.plan()
        device = plan.tightest
        figures = f"{format_bytes(device.needed_bytes)}, and has {format_bytes(device.capacity_bytes)}"
        is_copy = option.choice.engine == "ddp" and settings.name != "auto"
        if option.fullness <= 1:
            has = format_bytes(hardware.host_bytes or 0)
            refusal = Refusal(
                "does-not-fit",
                f"the job needs {format_bytes(option.host_bytes)} of host memory per node, and has {has}.",
            )
        elif is_copy or self._splitting_would_help(option):
            whole = "copy of the model" if is_copy else "row" if option.choice.layout.context == 1 else "share"
            refusal = Refusal(
                "replicates",
                f"strategy={settings.name} would only replicate the {'model' if is_copy else 'need'}.\n"
                f"  Each {noun} holds a whole {whole}: it needs {figures}. More {noun}s will not lower that.",
            )
        else:
            over = format_bytes(device.needed_bytes - device.capacity_bytes)
            nearest = " ".join(layout_overrides(plan.strategy, plan.layout))
            refusal = Refusal(
                "does-not-fit",
                f"no layout that the recipe allows fits {counted(count, noun)}.\n"
                f"  The nearest, {nearest}, is {over} over: the fullest {noun} needs {figures}.",
            )
        refusal.plan = plan
        return refusal

    def _splitting_would_help(self, option: Option) -> bool:
        """Whether the devices repeat what does not fit, and could instead share it."""
        layout, count = option.choice.layout, len(self.hardware.devices)
        if self.recipe.strategy.name == "auto" and self.recipe.strategy.context_parallel == "auto":
            return False
        spread = Layout(1, count, shard=count) if not self._traits.cannot_split else Layout(count, shard=count)
        if layout.context == spread.context and layout.shard * layout.pipeline == count:
            return False
        need = max(option.needs, key=lambda need: need.total)
        is_row_alone_too_large = need.activations + need.overhead > min(d.memory_bytes for d in self.hardware.devices)
        search = Search(
            self.recipe, self.search.costs, self.hardware, self._workload, replace(self.search.freedom, cuts=None)
        )
        return search.can_fit("ring", spread) or (is_row_alone_too_large and layout.context < spread.context)


def _to_try(key: str, asked: bool | str, obstacle: str | None) -> tuple[bool, ...]:
    if asked is True and obstacle:
        raise Refusal("unsupported", f"train.{key}=true cannot be exact for this model, because {obstacle}.")
    return (bool(asked),) if asked != "auto" else (False,) if obstacle else (False, True)


def _weighed(option: Option) -> float:
    """A layout that barely fits has to be clearly faster."""
    return option.seconds * (1.1 if option.fullness > COMFORTABLE else 1)


def layout_overrides(strategy: str, layout: Layout) -> tuple[str, ...]:
    """What asks for this layout, leaving out what `auto` gives under that strategy."""
    usual_context = layout.devices if strategy in ("ring", "ulysses") else 1
    overrides = [f"strategy={strategy}"]
    overrides += [f"strategy.context_parallel={layout.context}"] * (layout.context != usual_context)
    overrides += [f"strategy.stages={layout.pipeline}"] * (1 < layout.pipeline < layout.devices)
    overrides += [f"strategy.shard={layout.shard}"] * (1 < layout.shard < layout.devices)
    return tuple(overrides)
