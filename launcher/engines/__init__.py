"""Engines hold a model's weights across the ranks, and run its forward pass, backward pass and optimizer step.

`planning/engines/` describes each engine to the planner.
"""

from launcher.engines.base import Engine
from launcher.engines.ddp import DdpEngine
from launcher.engines.fsdp import FsdpEngine
from launcher.engines.pipeline import PipelineEngine
from launcher.engines.zero3 import Zero3Engine
from launcher.parallel.plans import engine_of

ENGINES: dict[str, type[Engine]] = {
    "ddp": DdpEngine,
    "fsdp": FsdpEngine,
    "pipeline": PipelineEngine,
    "zero3": Zero3Engine,
}


def engine_for(strategy: str) -> type[Engine]:
    return ENGINES[engine_of(strategy)]
