"""Which settings a recipe fixes, and which it leaves for the planner to search.

This module also refuses jobs that could not run with any amount of memory.
"""

import math
from dataclasses import dataclass
from functools import partial

from launcher.data.batches import steps_of_run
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
    """The values that the planner may try for each setting of a job, such as offloading or the micro-batch size.

    Where a field lists several values to try, the simplest comes first, as in `keep_gathered=("none", "weights",
    "all")`. None means that the planner may choose any value.
    """

    offloads: tuple[str, ...]
    micro_batch_size: int | None
    recompute: int | None
    stage_boundaries: tuple[int, ...] | None
    # For each memory optimization's key: (False,) if it must be off, (True,) if it must be on, or (False, True).
    optimizations: dict[str, tuple[bool, ...]]
    keep_gathered: tuple[str, ...]

    def optional_optimizations(self, tried: str) -> list[str]:
        """List the memory optimizations that the planner may turn on in one phase of its search.

        `tried` names the phase:
        - "before offload": the job does not fit in memory, and the planner tries these before it offloads more.
        - "last": the job does not fit even with offloading.
        - "for speed": the job fits, and the planner is looking for a faster plan.

        Each optimization is named by its key in the recipe's `train` section, such as "pair_layers". Optimizations that
        must be on or must be off are not listed.
        """
        return [
            key
            for key, values in self.optimizations.items()
            if len(values) > 1 and OPTIMIZATIONS_BY_KEY[key].tried == tried
        ]


class Constraints:
    """A recipe resolved against a model and hardware: the precision, the kernels and the allowed layouts.

    The constructor raises a `Refusal` if the job could not run with any amount of memory. If there are several reasons,
    it raises the one that comes first by `Refusal.precedence`.
    """

    def __init__(
        self, spec: ModelSpec, recipe: Recipe, hardware: Hardware, workload: Workload, is_forward_only: bool = False
    ) -> None:
        self.spec = spec
        self.recipe = recipe
        self.hardware = hardware
        self.workload = workload
        self.is_forward_only = is_forward_only
        self.config = spec.config()
        self.batch_size = workload.batch_size if recipe.train.batch_size == "auto" else recipe.train.batch_size
        self.sequences_per_step = min(self.batch_size, workload.sequences or self.batch_size)
        if workload.groups:  # The batch size counts prompts, and each of a prompt's replies is a sequence.
            self.sequences_per_step *= workload.groups.size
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

    @property
    def steps_per_epoch(self) -> int | None:
        """The number of steps in one pass over the data, or None if the size of the data is unknown."""
        sequences = self.workload.sequences
        return math.ceil(sequences / self.batch_size) if sequences else None

    @property
    def steps(self) -> int | None:
        """The run's number of optimizer steps, or None if neither the recipe nor the size of the data gives it."""
        if self.steps_per_epoch is None or self.is_forward_only:
            return self.recipe.train.steps
        return steps_of_run(self.recipe.train, self.steps_per_epoch)

    @property
    def tokens_per_step(self) -> float:
        """The mean number of tokens in a step that has all of its sequences."""
        return self.sequences_per_step * self.workload.mean_tokens_at(self.sequences_per_step)

    def _check_model(self) -> None:
        """Choose the precision and the kernels, and refuse settings that this model cannot run with."""
        recipe = self.recipe
        train = recipe.train
        traits = self.spec.traits
        self.precision = choose_precision(train.precision, self.hardware)
        if self.is_forward_only and (train.precision, self.precision) == ("auto", "bf16") and not self.spec.adapter:
            self.precision = "bf16-pure"  # Weights that are not updated need no copy in fp32.
        attention, attention_notes = choose_attention(recipe.model.attention, traits, self.hardware, self.precision)
        recurrent, recurrent_notes = choose_recurrent(train.scan_kernels, traits, self.hardware, self.precision)
        fused, fused_notes = choose_fused(recipe, self.spec, self.hardware, self.precision, self.is_forward_only)
        self.kernels = (*attention, *recurrent, *fused)
        self.kernel_notes = (*attention_notes, *recurrent_notes, *fused_notes)
        self._rules.check_precision(recipe)
        limit = traits.position_limit
        length = recipe.data.max_length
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
        self._optimizations = {key: self._allowed_values(OPTIMIZATIONS_BY_KEY[key]) for key in OPTIMIZATIONS_BY_KEY}
        if isinstance(train.recompute, int) and train.recompute > len(traits.layers):
            raise BadInput(f"train.recompute={train.recompute} is more than the model's {len(traits.layers)} layers.")
        if recipe.strategy.offload == "activations" and train.recompute in ("none", 0):
            message = "strategy.offload=activations moves the inputs of checkpointed layers. Use train.recompute=auto."
            raise BadInput(message)

    def _allowed_values(self, optimization: MemoryOptimization) -> tuple[bool, ...]:
        """Return the values that the search may try for a memory optimization: (False,), (True,) or (False, True).

        Raise `Refusal` if the recipe turns on an optimization that cannot run.
        """
        asked = getattr(self.recipe.train, optimization.key)
        obstacle = self._rules.refused_optimizations.get(optimization.key)
        why_inexact = optimization.obstacle(self.recipe, self.spec.traits)
        if why_inexact and not obstacle:
            obstacle = f"cannot be exact for this model, because {why_inexact}"
        if asked is True and obstacle:
            raise Refusal("unsupported", f"train.{optimization.key}=true {obstacle}.")
        if asked != "auto":
            return (asked,)
        return (False,) if obstacle else (False, True)

    def _read_device_map(self) -> None:
        settings = self.recipe.strategy
        self._stage_boundaries = None
        if settings.device_map == "auto":
            return
        device_map = read_device_map(settings.device_map)
        self._stage_boundaries = stage_boundaries_of(device_map, self.spec.meta_model(), self.spec.traits.flow)
        stages = len(self.hardware.devices) if settings.stages == "auto" else settings.stages
        check_stages_used(self._stage_boundaries, stages)

    def search_space(self) -> SearchSpace:
        strategy = self.recipe.strategy
        # Offloading frees nothing on a CPU rank, whose memory is host memory already.
        has_room_on_host = self.hardware.on_gpus and self.hardware.host_bytes is not None
        automatic_offloads = self._rules.automatic_offloads(self.recipe, has_room_on_host)
        return SearchSpace(
            offloads=automatic_offloads if strategy.offload == "auto" else (strategy.offload,),
            micro_batch_size=self._fixed_micro_batch_size(),
            recompute=self._fixed_recompute(),
            stage_boundaries=self._stage_boundaries,
            optimizations=self._optimizations,
            keep_gathered=("none", "weights", "all") if strategy.keep_gathered == "auto" else (strategy.keep_gathered,),
        )

    def _fixed_micro_batch_size(self) -> int | None:
        if rotary_follows_length(self.config) or self.spec.traits.cannot_pad:
            return 1
        size = self.recipe.train.micro_batch_size
        return None if size == "auto" else int(size)

    def _fixed_recompute(self) -> int | None:
        """Return how many layers must be checkpointed, or None if the search decides."""
        recompute = self.recipe.train.recompute
        if recompute == "auto":
            return 0 if self.is_forward_only else None
        if isinstance(recompute, str):
            return len(self.spec.traits.layers) if recompute == "full" else 0
        return recompute
