"""Bringing a rank from a job to its first step: the model, its engine, and the state of a resumed run."""

import torch

from launcher.engines import engine_for
from launcher.engines.base import Engine, EngineInputs
from launcher.hardware.meters import Activity
from launcher.kernels import CROSS_ENTROPY
from launcher.kernels.attention.backends import make_kernel
from launcher.kernels.selection import FusedKernels
from launcher.model.builder import assign_kernels, build_training_model, wrap_layers
from launcher.model.forward.micro_batch import MicroBatchMaker
from launcher.model.memory import optimizations_of
from launcher.model.memory.base import Layers
from launcher.objectives import objective_of
from launcher.objectives.base import Objective
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.mesh import Mesh
from launcher.parallel.plans import fused_operations
from launcher.runs.checkpoints.state import TrainedValues, restore, values_of
from launcher.training.job import Job, PlannedModel
from launcher.training.trainer import Trainer


def load_trainer(job: Job, device: torch.device, activity: Activity) -> Trainer:
    engine, maker = load_engine(job, objective := objective_of(job.recipe), device, activity)
    engine.warm_up(maker.make(job.corpus, []))
    activity.take_busy_seconds()  # Warming up is no part of the first step.
    trainer = Trainer(engine, objective, maker, job.recipe.train)
    if job.resumed and isinstance(initial := engine.setup.initial, TrainedValues):
        for shard in engine.optimizer_shards():
            restore(shard, initial.saved, job.recipe.optimizer, activity.beat)
        if (manifest := job.resumed.manifest).precision == job.plan.precision:
            trainer.loss_scale.value, trainer.loss_scale.good_steps = manifest.loss_scale, manifest.steps_at_loss_scale
    return trainer


def load_engine(
    job: PlannedModel, objective: Objective, device: torch.device, activity: Activity
) -> tuple[Engine, MicroBatchMaker]:
    activity.beat("loading")
    plan, spec, recipe = job.plan, job.spec, job.recipe
    head_loss = objective.head_loss(spec.traits.logits, is_fused=CROSS_ENTROPY in fused_operations(plan.kernels))
    model = build_training_model(spec, plan.precision, head_loss, FusedKernels.of(plan.kernels), plan.compile)
    assign_kernels(model, plan, device)
    layers = Layers(model, plan.recompute, device, plan.micro_batch_tokens)
    wrap_layers(layers, optimizations_of(plan.choice), plan.compile, activity)
    initial = values_of(spec, model.model, job.weight_files, job.resumed, recipe.train.seed, device)
    mesh = Mesh(plan.layout, device)
    maker = _micro_batch_maker(job, mesh, activity)
    setup = EngineInputs(model, initial, plan, recipe.resolved_optimizer, recipe.train.clip, mesh, activity)
    return engine_for(plan.strategy)(setup), maker


def _micro_batch_maker(job: PlannedModel, mesh: Mesh, activity: Activity) -> MicroBatchMaker:
    group, uses_ulysses = ContextGroup(mesh.context_group(), activity.waiting), job.plan.choice.uses_ulysses
    traits = job.spec.traits
    group.connect(mesh.device, uses_ulysses or bool(traits.recurrent), bool(traits.attention) and not uses_ulysses)
    kernel = make_kernel(job.plan.attention, mesh.device.type) if traits.attention else None
    fused = fused_operations(job.plan.kernels)
    return MicroBatchMaker(group, kernel, mesh.device, uses_ulysses, not traits.cannot_pack, fused)
