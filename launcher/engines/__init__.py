"""Engines: what holds the weights. `planning/engines/` has the layouts and the memory model of each."""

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
