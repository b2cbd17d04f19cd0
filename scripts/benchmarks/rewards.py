"""The reward of the benchmarks of GRPO. TRL's process loads it too, so it imports nothing of shardfit."""

from typing import Any


def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differ within every group, so that shardfit skips none."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]
