"""shardfit: fine-tune Hugging Face language models on several GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from launcher.errors import BadInput, Refusal, RunFailed, ShardfitError, Stopped
from launcher.events import Event

if TYPE_CHECKING:
    from launcher.api import clean, evaluate, export, generate, list_runs, plan, prepare, report, submit, train
    from launcher.recipe.compose import load_recipe

__all__ = [
    "BadInput",
    "Event",
    "Refusal",
    "RunFailed",
    "ShardfitError",
    "Stopped",
    "clean",
    "evaluate",
    "export",
    "generate",
    "list_runs",
    "load_recipe",
    "plan",
    "prepare",
    "report",
    "submit",
    "train",
]

# Maps each public name to its module. The module is imported when the name is first used, so that the command line
# starts without importing torch.
_LAZY = {"load_recipe": "launcher.recipe.compose"} | dict.fromkeys(
    ("clean", "evaluate", "export", "generate", "list_runs", "plan", "prepare", "report", "submit", "train"),
    "launcher.api",
)


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
