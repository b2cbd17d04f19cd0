"""The outline of a training run: build the model, shard it, load its weights, train, and save the final model.

Every rank runs all of this. Rank 0 also writes the run folder and reports progress.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from launcher.data.batches import make_sequences
from launcher.engines import engine_for
from launcher.engines.base import EngineInputs
from launcher.events import Notify
from launcher.hardware.devices import DTYPES, Hardware, trainable_dtype
from launcher.hardware.heap import release_freed_memory
from launcher.hardware.meters import Activity, MemoryMeter
from launcher.kernels import CROSS_ENTROPY
from launcher.kernels.selection import FusedKernels
from launcher.model.builder import assign_kernels, build_model, build_training_model, wrap_layers
from launcher.model.memory import optimizations_of
from launcher.model.memory.base import Layers
from launcher.objectives.base import Objective
from launcher.parallel.collectives import barrier
from launcher.parallel.mesh import Mesh
from launcher.parallel.plans import fused_operations
from launcher.runs.checkpoints.state import values_of
from launcher.runs.lock import check_still_held
from launcher.training.batch_source import EpochBatches
from launcher.training.checks.audit import Auditor
from launcher.training.held_out import HeldOutEvaluator
from launcher.training.images import ImageSupport, add_tower
from launcher.training.job import Job, PlannedModel
from launcher.training.loop import TrainingLoop
from launcher.training.micro_batching import micro_batch_maker
from launcher.training.reference_pass import load_with_reference_scores
from launcher.training.rollout_batches import RolloutBatches
from launcher.training.sampling.groups import GroupSampler
from launcher.training.save_policy import EndsWithin
from launcher.training.task_metrics import TaskMetrics
from launcher.training.teacher_outputs import objective_on_this_rank
from launcher.training.trainer import Trainer
from launcher.training.verdict import check_result
from launcher.utils import signals
from launcher.utils.disk import explaining_no_room

log = logging.getLogger(__name__)

_WHEN_FULL = "The last checkpoint is kept. Make room there, and the same command goes on from it."


def run_job(job: Job, hardware: Hardware, activity: Activity, ends_within: EndsWithin, notify: Notify | None) -> None:
    """Train a job to its end. On a stop signal or near the time limit, save and raise `Stopped` on every rank."""
    device = hardware.devices[dist.get_rank()]
    planned = job.plan.devices[dist.get_rank()]
    sequences, held_out = make_sequences(job.corpus, job.eval_corpus, job.recipe)
    batches = EpochBatches(sequences, job)
    task_metrics = TaskMetrics(job, activity) if job.questions else None
    group_sampler = GroupSampler(job, activity, sequences.steps_per_epoch) if job.prompt_rows else None

    def load(job: Job) -> Trainer:
        release_freed_memory(True)
        with signals.interruptible(job.folder.path, job.steps_done):
            trainer = load_trainer(job, device.torch_device(), activity)
        # Making malloc return freed memory to the operating system lowers memory use, but slows allocation. So after
        # loading, leave that behaviour on only if this rank trains on the CPU and may run short of memory.
        release_freed_memory(device.type == "cpu" and planned.peak_bytes > planned.capacity_bytes / 8)
        return trainer

    with MemoryMeter(device.torch_device()) as memory, _explaining_disk_errors(job):
        # Build the model, shard it, and load its weights.
        if job.reference:
            trainer, held_out = load_with_reference_scores(job, load, batches, held_out, ends_within)
        else:
            trainer = load(job)

        # Run the training steps. For GRPO, `batches` holds only prompts, and each step first samples its replies.
        source = RolloutBatches(job, batches, group_sampler, trainer) if group_sampler else batches
        auditor = Auditor(trainer.engine, device, memory, job.folder, trainer.images.weights.values())
        evaluator = HeldOutEvaluator(job, trainer, held_out, task_metrics, batches.sequences.steps_per_epoch)
        loop = TrainingLoop(job, trainer, source, evaluator, auditor, hardware, ends_within, notify)
        loop.run(memory)

        # Check and save the final model. If the run keeps its best checkpoint, use the best step by `train.best_by`.
        # Otherwise use the last step.
        result_step = loop.history.best or loop.steps_done
        if result_step != job.model_step:
            is_loaded = result_step == loop.steps_done
            check_result(job, trainer, source, loop.history, result_step, is_loaded)
            loop.saver.save_model(trainer, result_step, is_loaded)
        if job.steps_done < loop.steps_done:
            auditor.finish()
            log.info("%s", auditor.table())
        if dist.get_rank() == 0:
            job.folder.finish(result_step, "a callback" if loop.is_cut_short else None)
        loop.explain_end()
    trainer.engine.close()
    barrier()  # No rank returns before the run folder is complete.


def load_trainer(job: Job, device: torch.device, activity: Activity) -> Trainer:
    """Load the model for training. A resumed job also gets its optimizer state and loss scale back."""
    trainer = load_model(job, objective_on_this_rank(job, device), device, activity)
    trainer.warm_up(job.corpus)
    if job.resumed:
        trainer.restore(job.resumed.manifest, job.recipe.optimizer)
    return trainer


def load_model(job: PlannedModel, objective: Objective, device: torch.device, activity: Activity) -> Trainer:
    activity.beat("loading")
    plan = job.plan
    recipe = job.recipe

    # Build the standard transformers model on the meta device. Add the adapter and the chosen kernels, and replace the
    # output head with a module that computes the loss.
    head_loss = objective.head_loss(job.spec.traits.logits, is_fused=CROSS_ENTROPY in fused_operations(plan.kernels))
    model = build_training_model(job.spec, plan.precision, head_loss, FusedKernels.of(plan.kernels), plan.compile)
    assign_kernels(model, plan, device)
    if job.image_corpus:
        model.last_layer_with_images = job.spec.image_traits.last_layer_with_images

    # Wrap the model's layers in activation checkpointing and the plan's other memory optimizations.
    layers = Layers(model, plan.recompute, device, plan.micro_batch_tokens)
    wrap_layers(layers, optimizations_of(plan.choice), plan.compile, activity)

    # `model` was built without a vision tower. If the data has images, or the tower trains or has an adapter, build a
    # second model that includes the tower.
    spec = job.spec.with_vision() if job.image_corpus else job.spec
    whole_model = model.model
    if spec.loaded_towers:
        whole_model = build_model(spec, DTYPES[plan.precision], trainable_dtype(plan.precision))

    # Open the weights, from the pretrained files or a checkpoint. Nothing is read yet.
    weights = values_of(spec, whole_model, job.weight_files, job.resumed, recipe.train.seed, device)

    # Create the parallelism engine, such as FSDP, which shards the model over the ranks. The engine's constructor loads
    # only this rank's part of each weight.
    mesh = Mesh(plan.layout, device)
    maker = micro_batch_maker(job, model, mesh, activity)
    engine_inputs = EngineInputs(model, weights, plan, recipe.resolved_optimizer, recipe.train.clip, mesh, activity)
    engine = engine_for(plan.strategy)(engine_inputs)
    images = add_tower(job, whole_model, engine_inputs) if job.image_corpus else ImageSupport()
    return Trainer(engine, objective, maker, recipe.train, images)


@contextmanager
def _explaining_disk_errors(job: Job) -> Iterator[None]:
    """Turn a full disk, or a run folder that was deleted meanwhile, into an error that says so."""
    with explaining_no_room(job.folder.path, _WHEN_FULL):
        try:
            yield
        except FileNotFoundError:
            check_still_held(job.folder.path, job.lock_token)
            raise
