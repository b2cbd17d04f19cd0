"""The product's parts without ranks, for quick tests."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from launcher import load_recipe
from launcher.engines.base import load_whole
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.hardware.meters import Activity
from launcher.kernels.attention.backends import make_kernel
from launcher.kernels.selection import FusedKernels
from launcher.model.builder import build_training_model, wrap_layers
from launcher.model.forward.micro_batch import MicroBatchMaker
from launcher.model.memory import optimizations_of
from launcher.model.memory.base import Layers
from launcher.model.weights.initial import InitialValues
from launcher.objectives import objective_of
from launcher.parallel.context_group import ContextGroup
from launcher.preparation.job import prepare_job
from launcher.preparation.request import Request
from launcher.results.generation.prompt_files import read_prompt_rows
from launcher.runs.lock import RunLock
from tests.support import tiny

CPU = torch.device("cpu")


def prepare(model_folder, data, *overrides, ranks=1, restart=False, recipe=None):
    recipe = load_recipe(recipe, [f"model.name={model_folder}", f"data.path={data}", *overrides])
    flags = HardwareFlags(ranks)
    with RunLock() as lock:
        return prepare_job(Request(recipe, flags, restart=restart), find_hardware(flags, to_run=True), lock)


def model_and_batch(model_folder, documents, *overrides, recompute=0, optimizations=(), offload="none", compiles=False):
    """A loaded training model with just these savings, and one micro-batch of all the documents."""
    data = tiny.write_jsonl(model_folder.parent / "data.jsonl", documents)
    longest = max(len(document["input_ids"]) for document in documents)
    job = prepare(model_folder, data, f"data.max_length={longest}", *overrides, restart=True)
    head_loss = objective_of(job.recipe).head_loss(job.spec.traits.logits)
    model = build_training_model(job.spec, "fp32", head_loss, FusedKernels(), compiles)
    choice, activity = replace(job.plan.choice, optimizations=optimizations, offload=offload), Activity(CPU)
    wrap_layers(Layers(model, recompute, CPU), optimizations_of(choice), compiles, activity)
    initial = InitialValues(job.spec, model.model, job.weight_files, 0, CPU)
    setup = SimpleNamespace(training_model=model, initial=initial, device=CPU, activity=activity)
    load_whole(setup, dict(model.model.named_parameters()))
    kernel = make_kernel(job.plan.attention, "cpu") if job.spec.traits.attention else None
    return model, MicroBatchMaker(ContextGroup(), kernel, CPU, packs=not job.spec.traits.cannot_pack).make(
        job.corpus, range(len(documents))
    )


def read_prompts(file, data):
    return [row.prompt for row in read_prompt_rows(file, data)]
