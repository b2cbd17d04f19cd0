"""The planner's description of each parallelism engine in `launcher/engines/`, such as DDP or FSDP.

A description says how the engine can divide the work among devices, what it communicates, and how much memory it uses.
"""

from launcher.parallel.plans import engine_of
from launcher.planning.engines.ddp import DdpRules
from launcher.planning.engines.fsdp import FsdpRules
from launcher.planning.engines.pipeline import PipelineRules
from launcher.planning.engines.rules import EngineRules
from launcher.planning.engines.zero3 import Zero3Rules

# The planner's description of each parallelism engine. The keys are the same as those of `launcher.engines.ENGINES`.
ENGINE_RULES: dict[str, EngineRules] = {
    "ddp": DdpRules(),
    "fsdp": FsdpRules(),
    "pipeline": PipelineRules(),
    "zero3": Zero3Rules(),
}


def rules_for(strategy: str) -> EngineRules:
    return ENGINE_RULES[engine_of(strategy)]
