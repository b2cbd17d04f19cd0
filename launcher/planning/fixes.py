"""What to append to a refused command. Each candidate is planned as the user would type it, and kept if it fits."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from launcher.errors import BadInput, Fix, Refusal
from launcher.hardware.devices import Hardware
from launcher.hardware.inventory import MAX_DEVICES, HardwareFlags, describe_gpus, find_hardware
from launcher.model.memory import OPTIMIZATIONS_BY_KEY
from launcher.planning.layouts import layout_overrides
from launcher.planning.planner import Comparison, Planner
from launcher.recipe.compose import amended
from launcher.recipe.schema import Recipe

_UNLIMITED = 2**59
_PER_NODE = 8
_SHORTEST_WORTH_OFFERING = 128


def _length_in(overrides: Iterable[str]) -> int | None:
    return next((int(word.partition("=")[2]) for word in overrides if word.startswith("data.max_length=")), None)


class FixFinder:
    def __init__(self, planner: Planner, recipe: Recipe, hardware: Hardware, flags: HardwareFlags) -> None:
        self._planner, self._recipe, self._hardware, self._flags = planner, recipe, hardware, flags

    def fixes(self) -> tuple[Fix, ...]:
        """List the best fix that keeps the result, then those that change it, then more hardware."""
        keeping = self._fix([], changes_result=False) or self._with_offload()
        method, size = self._first(self._smaller_methods()), self._first(self._other_sizes())
        return tuple(fix for fix in (keeping, method, size, *self._shorter_than(size), self._more_hardware()) if fix)

    def _shorter_than(self, fix: Fix | None) -> list[Fix | None]:
        """Where the length came from the data, offer the next two powers of two below the longest that fits."""
        if not fix or not fix.examples_cut or self._recipe.data.max_length != "auto":
            return []
        power = 2 ** ((_length_in(fix.overrides) or 1) - 1).bit_length()
        lengths = [length for length in (power // 2, power // 4) if length >= _SHORTEST_WORTH_OFFERING]
        return [self._fix([f"data.max_length={length}"], changes_result=True) for length in lengths]

    def on_this_hardware(self) -> Fix | None:
        """Find the fix that gives up least, without more hardware."""
        return self._fix([], changes_result=False) or self._first(chain(self._smaller_methods(), self._other_sizes()))

    def _ask(self, overrides: Iterable[str], hardware: Hardware | None = None) -> Comparison | None:
        try:
            comparison = self._planner.compare(amended(self._recipe, overrides), hardware or self._hardware)
            return comparison if comparison.search else None  # Building the model for its search may be refused too.
        except (Refusal, BadInput):
            return None

    def _fitting(self, overrides: Iterable[str], hardware: Hardware | None = None) -> Comparison | None:
        comparison = self._ask(overrides, hardware)
        return comparison if comparison and comparison.any_fit() else None

    def _freeing(self) -> list[str]:
        """List the overrides that hand every choice of layout back to the planner."""
        strategy, train = self._recipe.strategy, self._recipe.train
        values = {
            "strategy.context_parallel": strategy.context_parallel,
            "strategy.offload": strategy.offload,
            "train.micro_batch_size": train.micro_batch_size,
            "train.recompute": train.recompute,
            **{f"train.{key}": getattr(train, key) for key in OPTIMIZATIONS_BY_KEY},
            "train.liger": train.liger or "auto",
            "train.triton": train.triton or "auto",
            "train.scan_kernels": train.scan_kernels or "auto",
            "model.attention": self._recipe.model.attention,
        }
        return [f"{key}=auto" for key, value in {"strategy": strategy.name, **values}.items() if value != "auto"]

    def _fix(
        self, change: list[str], changes_result: bool, hardware: Hardware | None = None, flags: Iterable[str] = ()
    ) -> Fix | None:
        """Make a fix of `change`, with as little else as makes it fit."""
        freeing, overrides = self._freeing(), change
        comparison = self._fitting(change, hardware)
        if not comparison and freeing and (comparison := self._fitting([*change, *freeing], hardware)):
            choice, overrides = comparison.best.choice, [*change, *freeing]
            named = list(layout_overrides(choice.strategy, choice.layout))
            others = [override for override in freeing if override != "strategy=auto"]
            keys, settings = ("shard", "keep_gathered", "stages", "device_map"), self._recipe.strategy
            own_keys = [f"strategy.{key}=auto" for key in keys if getattr(settings, key) != "auto"]
            # Naming the layout says more than `auto` does, if the rest of the recipe lets it fit.
            for shorter in (*([one] for one in own_keys + others), named, [*others, *named]):
                if found := self._fitting([*change, *shorter], hardware):
                    comparison, overrides = found, [*change, *shorter]
                    break
        if not comparison:
            return None
        need = max(comparison.best.needs, key=lambda need: need.total)
        length, workload = _length_in(change), self._planner.workload
        examples_cut = workload.examples_past(length) if length and workload else None
        return Fix(tuple(overrides), tuple(flags), changes_result, need.peak, need.total, examples_cut)

    def _first(self, changes: Iterable[list[str]]) -> Fix | None:
        return next(filter(None, (self._fix(change, changes_result=True) for change in changes)), None)

    def _with_offload(self) -> Fix | None:
        hardware = self._hardware
        roomy = hardware.on_gpus and self._fitting(self._freeing(), replace(hardware, host_bytes=_UNLIMITED))
        if not roomy:
            return None
        # The least offload that fits, even if more would be faster.
        candidate = min(
            (candidate for candidate in roomy.candidates if candidate.fits), key=lambda candidate: candidate.host_bytes
        )
        gibibytes = math.ceil(candidate.host_bytes / 2**30)
        if hardware.is_real and self._flags.host_memory is None:
            return None  # This machine has less, and saying otherwise would not give it more.
        larger = replace(hardware, host_bytes=gibibytes * 2**30)
        offload = [f"strategy.offload={candidate.choice.offload}"]
        flags = ["--host-memory", f"{gibibytes}GiB"]
        return self._fix([*self._freeing(), *offload], False, larger, flags)

    def _smaller_methods(self) -> Iterator[list[str]]:
        method = self._recipe.method
        free = self._ask(self._freeing())
        if free is None or (self._ask([]) is None and free.any_fit()):
            return  # Memory is not the trouble.
        yield from (
            [f"method={name}"] for name in {"full": ["lora", "qlora"], "lora": ["qlora"], "qlora": []}[method.name]
        )
        if method.name != "full" and not self._recipe.model.adapter:
            for rank in (rank for rank in (64, 16) if rank < method.rank):
                yield [*(["method=qlora"] if method.name == "lora" else []), f"method.rank={rank}"]

    def _other_sizes(self) -> Iterator[list[str]]:
        recipe, count = self._recipe, len(self._hardware.devices)
        limit = self._planner.spec.traits.position_limit
        length, workload = recipe.data.packed_length(self._planner.spec.trained_length), self._planner.workload
        if recipe.data.max_length == "auto" and workload:
            length = max(length, workload.longest_document)
        if limit and length > limit:
            yield [f"data.max_length={limit}"]
        is_refused = self._ask([]) is None
        if is_refused and recipe.train.batch_size == "auto":  # Packed in full, small data would have fewer sequences.
            yield [f"train.batch_size={count}", "data.packing=false"]
        elif is_refused and int(recipe.train.batch_size) < count:
            yield [f"train.batch_size={count}"]
        if is_refused and recipe.train.precision != "auto":
            yield ["train.precision=auto"]
        shortest = min(_SHORTEST_WORTH_OFFERING, length // 4)
        if free := self._ask([*self._freeing(), f"data.max_length={min(length, limit or _UNLIMITED)}"]):
            longest = free.search.longest_sequence(free.layouts)
            if max(2, shortest) <= longest < min(free.search.workload.longest[0], length):
                step = 2 ** max(0, longest.bit_length() - 4)  # A round number, within an eighth of the longest.
                yield [f"data.max_length={longest // step * step}"]

    def _more_hardware(self) -> Fix | None:
        if self._ask(self._freeing()) is None or self._fitting(self._freeing()):
            return None  # Either no hardware would help, or this is enough.
        candidates = list(self._larger_machines())
        # Doubling finds a size that fits, and the sizes just below it are then tried in turn.
        low, high = 0, 0
        while high < len(candidates) and not self._fitting(self._freeing(), candidates[high][0]()):
            low, high = high + 1, 2 * high + 1 if high < len(candidates) - 1 else len(candidates)
            high = min(high, len(candidates) - 1) if low < len(candidates) else high
        for hardware, flags in candidates[low : high + 1]:
            if fix := self._fix([], False, hardware(), flags):
                return fix
        return None

    def _larger_machines(self) -> Iterator[tuple[Callable[[], Hardware], list[str]]]:
        hardware, flags = self._hardware, self._flags
        if "," in str(flags.memory_limit):
            return  # A limit for each device says nothing of further ones.
        per_node = hardware.per_node
        if not hardware.on_gpus:
            for count in range(per_node + 1, 4 * _PER_NODE + 1) if flags.memory_limit else []:
                yield partial(find_hardware, replace(flags, cpu_ranks=count), False), ["--cpu-ranks", str(count)]
            return
        gpus = flags.gpus or describe_gpus(hardware.devices[:per_node])
        if hardware.nodes == 1 and "," not in gpus:
            name = describe_gpus(hardware.devices[:1]).partition("x")[2]
            for count in range(per_node + 1, _PER_NODE + 1):
                gpus, per_node = f"{count}x{name}", count
                yield partial(find_hardware, replace(flags, gpus=gpus), False), ["--gpus", gpus]
        described = ["--gpus", gpus] if gpus != flags.gpus else []
        for nodes in range(hardware.nodes + 1, min(64, MAX_DEVICES // per_node) + 1):
            larger = replace(flags, gpus=gpus, nodes=nodes)
            yield partial(find_hardware, larger, False), [*described, "--nodes", str(nodes)]
