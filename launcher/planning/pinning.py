"""The buffers that each engine pins in host memory when it offloads. PyTorch rounds each up to a power of two."""

from collections.abc import Iterator
from functools import lru_cache

from launcher.hardware.allocator import pinned_bytes
from launcher.layout import Engine
from launcher.planning.costs import Costs
from launcher.strategies.optimizers import grouped_names
from launcher.strategies.zero3 import BUCKET_ELEMENTS


@lru_cache(maxsize=64)
def pinning_waste(costs: Costs, engine: Engine, offload: str, shard: int, optimizer: str) -> int:
    """The bytes that one rank loses to that rounding, under offload `optimizer` or `all`."""
    buffers = (
        _zero3_buffers(costs, offload, shard, optimizer) if engine == "zero3" else _fsdp_buffers(costs, offload, shard)
    )
    return sum(pinned_bytes(size) - size for size in buffers)


def _fsdp_buffers(costs: Costs, offload: str, shard: int) -> Iterator[int]:
    """A shard of each offloaded weight, and one of its gradient."""
    for unit in costs.census.whole:
        for entry in unit.entries:
            size = -(-entry.rows // shard) * entry.row_elements * entry.item_bytes
            if entry.is_trainable:
                yield from (size, size)
            elif offload == "all":
                yield size


def _zero3_buffers(costs: Costs, offload: str, shard: int, optimizer: str) -> Iterator[int]:
    census, item_bytes = costs.census, costs.trained_item_bytes
    groups = [
        [-(-census.trained_tensors[name].numel() // shard) for name in names]
        for names in grouped_names(census.trained_tensors, optimizer, census.layers_name).values()
    ]
    yield item_bytes * sum(map(sum, groups))  # All gradients, while they are summed.
    for partitions in groups:
        for elements in _sub_groups(partitions):  # The weights that the optimizer steps, and their gradients again.
            yield from (item_bytes * elements, item_bytes * elements)
    if offload == "all":
        yield from (costs.gathered_item_bytes("zero3") * sum(partitions) for partitions in groups)
        frozen = [entry for unit in census.whole for entry in unit.entries if not entry.is_trainable]
        yield from (-(-entry.rows * entry.row_elements // shard) * entry.item_bytes for entry in frozen)


def _sub_groups(partitions: list[int]) -> Iterator[int]:
    """DeepSpeed ends a sub-group with the parameter that fills it."""
    elements = 0
    for size in partitions:
        elements += size
        if elements >= BUCKET_ELEMENTS:
            yield elements
            elements = 0
    if elements:
        yield elements
