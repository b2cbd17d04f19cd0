"""What a recipe fixes and what it leaves to the search, with every refusal that does not depend on memory."""

from dataclasses import dataclass
from functools import partial

from launcher.errors import BadInput, Refusal
from launcher.hardware.devices import Hardware, choose_precision
from launcher.model.configuration import rotary_follows_length
from launcher.model.device_map import check_stages_used, read_device_map, stage_boundaries_of
from launcher.model.memory import OPTIMIZATIONS_BY_KEY
from launcher.model.memory.base import MemoryOptimization
from launcher.model.spec import ModelSpec
from launcher.planning.engines import rules_for
from launcher.planning.engines.rules import EngineRules
from launcher.planning.fused_kernels import choose_fused
from launcher.planning.kernels import choose_attention, choose_recurrent
from launcher.planning.layouts import allowed_layouts
from launcher.planning.workload import Workload
from launcher.recipe.schema import Recipe


@dataclass(frozen=True)
class SearchSpace:
    """The values that the search may try, the plainer first. None leaves it any."""

    offloads: tuple[str, ...]
    micro_batch_size: int | None
    recompute: int | None
    stage_boundaries: tuple[int, ...] | None
    # By each saving's key: whether it may be off, on, or either.
    optimizations: dict[str, tuple[bool, ...]]
    keep_gathered: tuple[str, ...]

    def optional_optimizations(self, tried: str) -> list[str]:
        return [
            key
            for key, values in self.optimizations.items()
            if len(values) > 1 and OPTIMIZATIONS_BY_KEY[key].tried == tried
        ]


class Constraints:
    """A recipe resolved against a model and hardware. Construction raises the first refusal, if there is any."""

    def __init__(self, spec: ModelSpec, recipe: Recipe, hardware: Hardware, workload: Workload) -> None:
        self.spec, self.recipe, self.hardware, self.workload = spec, recipe, hardware, workload
        self.config = spec.config()
        self.batch_size = workload.batch_size if recipe.train.batch_size == "auto" else recipe.train.batch_size
        self.sequences_per_step = min(self.batch_size, workload.sequences or self.batch_size)
        self._rules = EngineRules() if recipe.strategy.name == "auto" else rules_for(recipe.strategy.name)
        self.layouts, self.refused = allowed_layouts(
            recipe.strategy, spec.traits, hardware, self.sequences_per_step, spec.expert_counts
        )
        refusals = []
        for check in (partial(self._rules.check, recipe, hardware), self._check_model, self._read_device_map):
            try:
                check()
            except Refusal as refusal:
                refusals.append(refusal)
        if not self.layouts:
            refusals += list(self.refused.values())[:1]
        if refusals:
            raise min(refusals, key=Refusal.precedence)

    def _check_model(self) -> None:
        recipe, train, traits = self.recipe, self.recipe.train, self.spec.traits
        self.precision = choose_precision(train.precision, self.hardware)
        attention, attention_notes = choose_attention(recipe.model.attention, traits, self.hardware, self.precision)
        recurrent, recurrent_notes = choose_recurrent(train.scan_kernels, traits, self.hardware, self.precision)
        fused, fused_notes = choose_fused(recipe, self.spec, self.hardware, self.precision)
        self.kernels = (*attention, *recurrent, *fused)
        self.kernel_notes = (*attention_notes, *recurrent_notes, *fused_notes)
        self._rules.check_precision(recipe)
        limit, length = traits.position_limit, recipe.data.max_length
        if limit and length != "auto" and length > limit:
            message = f"this model's position table ends at {limit:,}, below data.max_length={length}."
            raise Refusal("unsupported", message)
        if traits.cannot_pad and recipe.objective.needs.examples.group_size > 1:
            message = f"a pair's replies share a micro-batch, which this model's cannot, because {traits.cannot_pad}."
            raise Refusal("unsupported", message)
        if traits.cannot_pad and train.micro_batch_size not in ("auto", 1):
            raise Refusal("unsupported", f"this model takes one document per micro-batch, because {traits.cannot_pad}.")
        if rotary_follows_length(self.config) and train.micro_batch_size not in ("auto", 1):
            message = "this model scales its positions by each sequence's length, so none can share a micro-batch."
            raise Refusal("unsupported", message)
        self._savings = {key: self._values_of(saving) for key, saving in OPTIMIZATIONS_BY_KEY.items()}
        if isinstance(train.recompute, int) and train.recompute > len(traits.layers):
            raise BadInput(f"train.recompute={train.recompute} is more than the model's {len(traits.layers)} layers.")
        if recipe.strategy.offload == "activations" and train.recompute in ("none", 0):
            message = "strategy.offload=activations moves the inputs of checkpointed layers. Use train.recompute=auto."
            raise BadInput(message)

    def _values_of(self, saving: MemoryOptimization) -> tuple[bool, ...]:
        asked, inexact = getattr(self.recipe.train, saving.key), saving.obstacle(self.recipe, self.spec.traits)
        obstacle = self._rules.refused_optimizations.get(saving.key)
        obstacle = obstacle or (inexact and f"cannot be exact for this model, because {inexact}")
        if asked is True and obstacle:
            raise Refusal("unsupported", f"train.{saving.key}=true {obstacle}.")
        return (asked,) if asked != "auto" else (False,) if obstacle else (False, True)

    def _read_device_map(self) -> None:
        settings, self._cuts = self.recipe.strategy, None
        if settings.device_map != "auto":
            self._cuts = stage_boundaries_of(
                read_device_map(settings.device_map), self.spec.meta_model(), self.spec.traits.flow
            )
            check_stages_used(self._cuts, len(self.hardware.devices) if settings.stages == "auto" else settings.stages)

    def search_space(self) -> SearchSpace:
        strategy, train, traits = self.recipe.strategy, self.recipe.train, self.spec.traits
        # A CPU rank's memory is the host's already.
        has_room_on_host = self.hardware.on_gpus and self.hardware.host_bytes is not None
        automatic = self._rules.automatic_offloads(self.recipe, has_room_on_host)
        size = 1 if rotary_follows_length(self.config) or traits.cannot_pad else train.micro_batch_size
        named_counts = {"auto": None, "none": 0, "full": len(traits.layers)}
        return SearchSpace(
            offloads=automatic if strategy.offload == "auto" else (strategy.offload,),
            micro_batch_size=None if size == "auto" else int(size),
            recompute=named_counts[train.recompute] if isinstance(train.recompute, str) else train.recompute,
            stage_boundaries=self._cuts,
            optimizations=self._savings,
            keep_gathered=("none", "weights", "all") if strategy.keep_gathered == "auto" else (strategy.keep_gathered,),
        )
