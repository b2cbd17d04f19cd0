"""Context managers that run a case of GRPO with a stand-in for vLLM, which is a thread of the first rank."""

from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist

import launcher
from tests.support import reference, resuming
from tests.support.vllm_stand_in import serving


def _model_folder(overrides):
    return dict(word.split("=", 1) for word in overrides)["model.name"]


def _attempt(train, overrides, options, model_folder, **flags):
    """Train with a server of its own. Return the error, and on the first rank the adapters that are left loaded."""
    with serving(model_folder, **flags) if dist.get_rank() == 0 else nullcontext() as server:
        error = None
        try:
            train(None, [*overrides, *([f"objective.server={server.url}"] if server else [])], **options)
        except launcher.ShardfitError as failure:
            if failure.is_crash:
                raise
            error = failure.describe()
        return {"error": error, "left": server and list(server.adapters)}


@contextmanager
def on_a_server():
    attempts = []

    def run(train, overrides, options):
        attempts.append(_attempt(train, overrides, options, _model_folder(overrides)))

    with resuming._instead(run):
        yield attempts


@contextmanager
def on_two_wrong_servers_first():
    """The first server ignores the adapter, the second has another base, and the third is right."""
    attempts = []

    def run(train, overrides, options):
        right = _model_folder(overrides)
        other = resuming._run_folder(overrides).with_name("other-base")
        if dist.get_rank() == 0:
            model = reference.load(right)
            torch.manual_seed(0)
            for parameter in model.parameters():
                parameter.data += 0.1 * torch.randn_like(parameter)
            model.save_pretrained(other)
        attempts.append(_attempt(train, overrides, options, right, ignored_modules=("proj",)))
        attempts.append(_attempt(train, overrides, options, other))
        attempts.append(_attempt(train, overrides, options, right))

    with resuming._instead(run):
        yield attempts
