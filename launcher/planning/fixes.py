"""Finding the recipe overrides and command-line flags that would make a job fit, after the planner has rejected it.

Every suggestion is checked. Each possible change is applied to the recipe as the user would type it, the job is planned
again, and the change is offered only if the job then fits. If a change is not enough, it is tried again with the
settings that the planner can choose, such as `strategy` and `train.micro_batch_size`, all reset to `auto`. If the job
then fits, `FixFinder` tries resetting fewer of those settings.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from launcher.errors import BadInput, Fix, Refusal
from launcher.hardware.devices import Hardware
from launcher.hardware.inventory import (
    MAX_DEVICES,
    MOST_NODES_TRIED,
    USUAL_PER_NODE,
    HardwareFlags,
    describe_gpus,
    find_hardware,
)
from launcher.model.memory import OPTIMIZATIONS_BY_KEY
from launcher.planning.assembling import plan_of
from launcher.planning.layouts import layout_overrides
from launcher.planning.planner import Comparison, Planner
from launcher.planning.workload import GroupLoad, budgets_below
from launcher.recipe.compose import amended
from launcher.recipe.schema import Recipe

_UNLIMITED = 2**59
# The most CPU ranks that are suggested when a job does not fit.
_MOST_CPU_RANKS = 32
# Do not suggest a `data.max_length` below this many tokens. If a quarter of the job's current sequence length is less
# than this, `_other_sizes` uses that quarter as the minimum instead.
_SHORTEST_WORTH_OFFERING = 128
# For each method, the methods that need less memory.
_SMALLER_METHODS = {"full": ["lora", "qlora"], "lora": ["qlora"], "qlora": []}
# For each value of `method.vision`, the values that train less of the vision tower.
_LESS_VISION = {"all": ["projector", "frozen"], "projector": ["frozen"], "frozen": []}


class _Machine(NamedTuple):
    """Hardware with more devices or nodes than the job has now, and the command-line flags that describe it."""

    make_hardware: Callable[[], Hardware]
    flags: list[str]


class FixFinder:
    """Finds changes to a recipe or to the hardware flags that would make a refused job fit."""

    def __init__(self, planner: Planner, recipe: Recipe, hardware: Hardware, flags: HardwareFlags) -> None:
        # A fix may reset the only setting that shows that the job has images, for example by setting
        # `method.vision=frozen`. The planner must still plan for images after such a fix.
        self._planner = replace(planner, assumes_images=recipe.expects_images)
        self._recipe = recipe
        self._hardware = hardware
        self._flags = flags

    def fixes(self) -> tuple[Fix, ...]:
        """List the changes that would make the job fit.

        Changes that do not affect the training result come first, among them generating less for `train.metrics`.
        Next is a method that needs less memory, such as LoRA. Then come training less of the vision tower and smaller
        images, then a different sequence length, batch size or precision, and last, more hardware.
        """
        same_result = self._fix([], changes_result=False) or self._with_offload()
        smaller_method = self._first_that_fits(self._smaller_methods())
        for_images = (self._first_that_fits(self._less_vision()), self._first_that_fits(self._smaller_images()))
        other_size = self._first_that_fits(self._other_sizes())
        other_sizes = (other_size, *self._shorter_than(other_size))
        less_generating = self._less_generating()
        fixes = (same_result, *less_generating, smaller_method, *for_images, *other_sizes, self._more_hardware())
        return tuple(fix for fix in fixes if fix)

    def on_this_hardware(self) -> Fix | None:
        """Return the fix that makes the job fit this hardware with the least effect on the result, or None."""
        same_result = self._fix([], changes_result=False)
        changes = chain(self._smaller_methods(), self._other_sizes(), self._less_vision(), self._smaller_images())
        return same_result or self._first_that_fits(changes)

    # The methods below test whether a change to the recipe makes the job fit.

    def _fix(
        self, change: list[str], changes_result: bool, hardware: Hardware | None = None, flags: Iterable[str] = ()
    ) -> Fix | None:
        """Return a `Fix` with the overrides in `change`, plus as few other overrides as the job needs in order to fit.

        Return None if the job does not fit with `change`, whichever other overrides are added.
        """
        fitting = self._fewest_overrides(change, hardware)
        if fitting is None:
            return None
        overrides, comparison = fitting
        needs = [one.best.largest_need for one in (comparison, comparison.of_teacher) if one]
        need = max(needs, key=lambda need: need.total)
        length = _max_length_in(change)
        workload = self._planner.workload
        try:
            plan = plan_of(comparison, finds_longest_context=False)
        except (Refusal, BadInput):  # For example, the change may contradict the user's DeepSpeed config.
            return None
        # These changes pack the measured data into another number of sequences, and so of steps. Only tokenizing the
        # data again would give that number.
        repacks = workload and any(override.startswith(("data.", "train.batch_size")) for override in change)
        knows_steps = bool(self._recipe.train.steps) or not repacks
        return Fix(
            overrides=tuple(overrides),
            flags=tuple(flags),
            changes_result=changes_result,
            peak_bytes=need.peak,
            needed_bytes=need.total,
            examples_cut=workload.examples_past(length) if length and workload else None,
            step_seconds=plan.step_seconds,
            tokens_per_second=plan.tokens_per_second,
            total_seconds=plan.total_seconds if knows_steps else None,
            gpu_hours=plan.gpu_hours if knows_steps else None,
        )

    def _fewest_overrides(self, change: list[str], hardware: Hardware | None) -> tuple[list[str], Comparison] | None:
        """Add as few overrides to `change` as the job needs in order to fit, such as "train.micro_batch_size=auto".

        Return all of the overrides, and a `Comparison` of the parallel layouts that are possible with them. Return None
        if the job cannot fit.
        """
        if comparison := self._fitting(change, hardware):
            return change, comparison
        resets = self._resets_to_auto()
        with_all_resets = self._fitting([*change, *resets], hardware) if resets else None
        if with_all_resets is None:
            return None

        settings = self._recipe.strategy
        strategy_keys = ("shard", "keep_gathered", "stages", "device_map")
        strategy_resets = [f"strategy.{key}=auto" for key in strategy_keys if getattr(settings, key) != "auto"]
        other_resets = [override for override in resets if override != "strategy=auto"]
        choice = with_all_resets.best.choice
        best_layout = list(layout_overrides(choice.strategy, choice.layout))
        # First try resetting one setting at a time to `auto`, which is the simplest fix. Then try overrides that spell
        # out the best layout, such as `strategy=fsdp`. Resetting every setting, including `strategy=auto`, is the last
        # resort, because it does not show the user which layout will run.
        attempts = [[reset] for reset in strategy_resets + other_resets]
        attempts += [best_layout, [*other_resets, *best_layout]]
        for attempt in attempts:
            if comparison := self._fitting([*change, *attempt], hardware):
                return [*change, *attempt], comparison
        return [*change, *resets], with_all_resets

    def _first_that_fits(self, changes: Iterable[list[str]]) -> Fix | None:
        for change in changes:
            if fix := self._fix(change, changes_result=True):
                return fix
        return None

    def _compare(self, overrides: Iterable[str], hardware: Hardware | None = None) -> Comparison | None:
        """Apply `overrides` to the recipe, and return a `Comparison` of the parallel layouts for the changed recipe.

        Return None if the job could not run with any amount of memory.
        """
        try:
            recipe = amended(self._recipe, overrides)
            planner = self._planner
            if recipe.data.image_tokens != self._recipe.data.image_tokens:
                planner = planner.with_smaller_images(recipe)
            comparison = planner.compare(recipe, hardware or self._hardware)
            _ = comparison.search  # The `search` property builds the model, which can also raise `Refusal`.
        except (Refusal, BadInput):
            return None
        return comparison

    def _fitting(self, overrides: Iterable[str], hardware: Hardware | None = None) -> Comparison | None:
        """Return a `Comparison` of the parallel layouts for the recipe with `overrides`, or None if no layout fits."""
        comparison = self._compare(overrides, hardware)
        return comparison if comparison and comparison.any_fit() else None

    def _resets_to_auto(self) -> list[str]:
        """List the overrides, such as "strategy.offload=auto", that let the planner choose the layout and kernels."""
        strategy = self._recipe.strategy
        train = self._recipe.train
        values = {
            "strategy": strategy.name,
            "strategy.context_parallel": strategy.context_parallel,
            "strategy.offload": strategy.offload,
            "train.micro_batch_size": train.micro_batch_size,
            "train.recompute": train.recompute,
            **{f"train.{key}": getattr(train, key) for key in OPTIMIZATIONS_BY_KEY},
            # If the user turned a kernel library off, it must stay off. `or "auto"` replaces False with "auto", so that
            # the setting is left out of the returned overrides.
            "train.liger": train.liger or "auto",
            "train.triton": train.triton or "auto",
            "train.scan_kernels": train.scan_kernels or "auto",
            "model.attention": self._recipe.model.attention,
        }
        return [f"{key}=auto" for key, value in values.items() if value != "auto"]

    # The methods below propose changes to the recipe or the hardware.

    def _with_offload(self) -> Fix | None:
        """Return a fix that uses CPU offload, including a `--host-memory` flag for the RAM that the job then needs."""
        hardware = self._hardware
        if not hardware.on_gpus:
            return None
        if hardware.is_real and self._flags.host_memory is None:
            # On real hardware without `--host-memory`, the planner has already considered offloading to all of the
            # machine's RAM. Suggesting that flag would not give the job any more.
            return None
        unlimited = self._fitting(self._resets_to_auto(), replace(hardware, host_bytes=_UNLIMITED))
        if not unlimited:
            return None
        # Of the layouts that fit, offer the one that takes the least host memory, even if another would be faster.
        fitting = [candidate for candidate in unlimited.candidates if candidate.fits]
        least = min(fitting, key=lambda candidate: candidate.host_bytes)
        host_bytes = least.host_bytes
        if unlimited.of_teacher:
            host_bytes = max(host_bytes, min(one.host_bytes for one in unlimited.of_teacher.candidates if one.fits))
        gibibytes = math.ceil(host_bytes / 2**30)
        return self._fix(
            [*self._resets_to_auto(), f"strategy.offload={least.choice.offload}"],
            changes_result=False,
            hardware=replace(hardware, host_bytes=gibibytes * 2**30),
            flags=["--host-memory", f"{gibibytes}GiB"],
        )

    def _lacks_memory(self) -> bool:
        """Say whether the job was rejected for its memory. If it was not, saving memory would not help."""
        with_resets = self._compare(self._resets_to_auto())
        return with_resets is not None and (self._compare([]) is not None or not with_resets.any_fit())

    def _smaller_methods(self) -> Iterator[list[str]]:
        """Yield lists of overrides to try: first methods that need less memory, such as LoRA, then lower LoRA ranks."""
        if not self._lacks_memory():
            return
        method = self._recipe.method
        for name in _SMALLER_METHODS[method.name]:
            yield [f"method={name}"]
        if method.name == "full" or self._recipe.model.adapter:
            return
        to_qlora = ["method=qlora"] if method.name == "lora" else []
        for rank in (64, 16):
            if rank < method.rank:
                yield [*to_qlora, f"method.rank={rank}"]

    def _less_generating(self) -> list[Fix | None]:
        """If generating the replies for `train.metrics` is what does not fit, offer shorter replies, or none."""
        train = self._recipe.train
        without_metrics = ["train.metrics=[]", *(["train.best_by=loss"] if train.best_metric else [])]
        if not train.measured_metrics or not self._lacks_memory():
            return []
        if self._fitting(self._resets_to_auto()) or not self._fitting([*without_metrics, *self._resets_to_auto()]):
            return []
        lengths = [2**power for power in reversed(range(4, (train.max_new_tokens - 1).bit_length()))]
        shorter = (self._fix([f"train.max_new_tokens={length}"], bool(train.best_metric)) for length in lengths)
        return [next(filter(None, shorter), None), self._fix(without_metrics, bool(train.best_metric))]

    def _less_vision(self) -> Iterator[list[str]]:
        """Yield lists of overrides to try. Each trains less of the vision tower than the one before."""
        if self._lacks_memory() and not self._planner.is_forward_only:
            for vision in _LESS_VISION[self._recipe.method.vision]:
                yield [f"method.vision={vision}"]

    def _smaller_images(self) -> Iterator[list[str]]:
        """Yield the override that sets `data.image_tokens` to the highest power of two with which the job may fit."""
        images = self._planner.images(self._recipe) if self._lacks_memory() else None
        if not images:
            return
        changes = [[f"data.image_tokens={budget}"] for budget in budgets_below(images.largest_tokens)]

        def is_low_enough(change: list[str]) -> bool:
            # If the model's processor rejects a value of `data.image_tokens` as too small, `comparison` is None. Return
            # True in that case too, so that the search continues among the higher values.
            comparison = self._compare([*change, *self._resets_to_auto()])
            return comparison is None or comparison.any_fit()

        # Use a binary search, because each value of `data.image_tokens` that is tried means tracing the vision tower's
        # memory use again.
        highest = bisect.bisect(changes, False, key=is_low_enough)
        yield from changes[highest : highest + 1]

    def _other_sizes(self) -> Iterator[list[str]]:
        """Yield lists of overrides to try. Each changes the sequence length, the batch size or the precision."""
        recipe = self._recipe
        spec = self._planner.spec
        workload = self._planner.workload
        length = recipe.data.packed_length(spec.trained_length)
        if recipe.data.max_length == "auto" and workload:
            length = max(length, workload.longest_document)
        position_limit = spec.traits.position_limit
        if position_limit and length > position_limit:
            yield [f"data.max_length={position_limit}"]

        # If the job could not run with any amount of memory, the cause may be a batch size smaller than the number of
        # devices, or an unsupported precision. Try changing each of the two.
        if self._compare([]) is None:
            device_count = len(self._hardware.devices)
            if recipe.train.batch_size == "auto":
                # Also turn packing off. Packing joins examples into fewer sequences, so a small data set might not have
                # one sequence for each device.
                yield [f"train.batch_size={device_count}", "data.packing=false"]
            elif int(recipe.train.batch_size) < device_count:
                yield [f"train.batch_size={device_count}"]
            if recipe.train.precision != "auto":
                yield ["train.precision=auto"]

        allowed_length = min(length, position_limit or _UNLIMITED)
        with_resets = self._compare([*self._resets_to_auto(), f"data.max_length={allowed_length}"])
        if with_resets is None:
            return
        longest = with_resets.longest_sequence()
        if groups := with_resets.search.workload.groups:
            yield from _shorter_rollouts(longest, groups)
            return
        shortest = max(2, min(_SHORTEST_WORTH_OFFERING, length // 4))
        if shortest <= longest < min(with_resets.search.workload.longest[0], length):
            # Round the suggested length down to a multiple of `step`, which shortens it by at most an eighth.
            step = 2 ** max(0, longest.bit_length() - 4)
            yield [f"data.max_length={longest // step * step}"]

    def _shorter_than(self, fix: Fix | None) -> list[Fix | None]:
        """Return further fixes that set `data.max_length` to the two powers of two below the length in `fix`.

        For example, a length of 3000 gives 2048 and 1024. These fixes are offered only if `fix` truncates examples and
        the recipe has `data.max_length=auto`.
        """
        if not fix or not fix.examples_cut or self._recipe.data.max_length != "auto":
            return []
        length = _max_length_in(fix.overrides) or 1
        rounded_up = 2 ** (length - 1).bit_length()
        return [
            self._fix([f"data.max_length={shorter}"], changes_result=True)
            for shorter in (rounded_up // 2, rounded_up // 4)
            if shorter >= _SHORTEST_WORTH_OFFERING
        ]

    def _more_hardware(self) -> Fix | None:
        """Return a fix that adds the fewest devices or nodes with which the job fits, or None."""
        resets = self._resets_to_auto()
        with_resets = self._compare(resets)
        if with_resets is None or with_resets.any_fit():
            # More hardware is not the fix: either the job cannot run with any amount of memory, or it fits on this
            # hardware once its settings are reset to `auto`.
            return None
        machines = list(self._larger_machines())
        # Find the smallest machine on which the job fits. Planning for every machine would be slow, so use an
        # exponential search: try the indices 0, 1, 3, 7 and so on until the job fits. Then try, in order, the machines
        # that the last jump skipped.
        low = 0
        high = 0
        while low < len(machines) and not self._fitting(resets, machines[high].make_hardware()):
            low = high + 1
            high = min(2 * high + 1, len(machines) - 1)
        for machine in machines[low : high + 1]:
            if fix := self._fix([], changes_result=False, hardware=machine.make_hardware(), flags=machine.flags):
                return fix
        return None

    def _larger_machines(self) -> Iterator[_Machine]:
        """Yield machines in increasing size: first more devices in the one node, and then more nodes."""
        hardware = self._hardware
        flags = self._flags
        if "," in str(flags.memory_limit):
            return  # `--memory-limit` has one value per existing device, so the memory of any added device is unknown.

        def machine(larger: HardwareFlags, *words: str) -> _Machine:
            return _Machine(partial(find_hardware, larger, to_run=False), list(words))

        per_node = hardware.per_node
        if not hardware.on_gpus:
            # When training on the CPU, adding ranks adds memory only if `--memory-limit` gives each rank a fixed
            # amount. Otherwise the ranks just divide the same RAM among themselves.
            if flags.memory_limit:
                for count in range(per_node + 1, _MOST_CPU_RANKS + 1):
                    yield machine(replace(flags, cpu_ranks=count), "--cpu-ranks", str(count))
            return
        gpus = flags.gpus or describe_gpus(hardware.devices[:per_node])
        if hardware.nodes == 1 and "," not in gpus:
            card = describe_gpus(hardware.devices[:1]).partition("x")[2]
            while per_node < USUAL_PER_NODE:
                per_node += 1
                gpus = f"{per_node}x{card}"
                yield machine(replace(flags, gpus=gpus), "--gpus", gpus)
        gpus_flag = ["--gpus", gpus] if gpus != flags.gpus else []
        for nodes in range(hardware.nodes + 1, min(MOST_NODES_TRIED, MAX_DEVICES // per_node) + 1):
            yield machine(replace(flags, gpus=gpus, nodes=nodes), *gpus_flag, "--nodes", str(nodes))


def _shorter_rollouts(longest: int, groups: GroupLoad) -> Iterator[list[str]]:
    """Yield overrides that bring a prompt with its reply within `longest` tokens. Each length is a power of two."""

    def rounded_down(length: int) -> int:
        return 2 ** (length.bit_length() - 1)

    if _SHORTEST_WORTH_OFFERING <= longest - groups.longest_prompt < groups.reply_tokens:
        yield [f"objective.max_new_tokens={rounded_down(longest - groups.longest_prompt)}"]
    if _SHORTEST_WORTH_OFFERING <= longest - groups.reply_tokens < groups.longest_prompt:
        yield [f"data.max_length={rounded_down(longest - groups.reply_tokens)}"]
    if _SHORTEST_WORTH_OFFERING <= longest // 2 < min(groups.longest_prompt, groups.reply_tokens):
        yield [f"{key}={rounded_down(longest // 2)}" for key in ("objective.max_new_tokens", "data.max_length")]


def _max_length_in(overrides: Iterable[str]) -> int | None:
    """Return the value that the overrides give `data.max_length`, if they set it."""
    for override in overrides:
        key, _, value = override.partition("=")
        if key == "data.max_length":
            return int(value)
    return None
