"""The training loop. Every rank runs it; rank 0 also writes and reports."""

import itertools
import logging
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

from launcher import signals
from launcher.attention.group import ContextGroup
from launcher.attention.kernels import make_kernel
from launcher.checkpoints.state import TrainedValues, restore
from launcher.data.batches import Row, Rows, make_rows
from launcher.disk import explaining_no_room
from launcher.errors import Stopped
from launcher.hardware.devices import DTYPES, Device, trainable_dtype
from launcher.hardware.heap import give_back_at_once
from launcher.hardware.meters import Activity, MemoryMeter
from launcher.hardware.scheduling import yielding_to_transfers
from launcher.model.fusing import fuse, liger_kernels
from launcher.model.initial import InitialValues
from launcher.model.micro_batch import MicroBatchMaker
from launcher.model.offloading import HostOffload
from launcher.model.pairing import Pairing
from launcher.model.tiling import in_tiles
from launcher.model.trainee import Trainee
from launcher.recipe.saved import flat_settings
from launcher.reporting.terminal import StepProgress
from launcher.reporting.trackers import TrackedRun, tracking
from launcher.strategies import start_strategy
from launcher.strategies.base import Setup, Strategy, sum_over_ranks
from launcher.strategies.groups import neighbours
from launcher.training.audit import INTERVAL, Auditor
from launcher.training.job import Job
from launcher.training.pacing import EndsWithin, Pacer
from launcher.training.saving import Saver
from launcher.training.schedule import learning_rate
from launcher.training.steps import Stepper, StepResult

log = logging.getLogger(__name__)

# For a model on its own attention. Each of its documents has another length, and cuDNN would build a plan for each.
_STOCK_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_WHEN_FULL = "The last checkpoint is kept. Make room there, and the same command goes on from it."


def run_job(job: Job, device: Device, activity: Activity, ends_within: EndsWithin) -> None:
    """Raises `Stopped`, on every rank, once a run that was asked to stop is saved."""
    rows, eval_rows = make_rows(job.corpus, job.eval_corpus, job.recipe.data, job.recipe.train.seed)
    planned = job.plan.devices[dist.get_rank()]
    saver = Saver(job, rows.steps_per_epoch(job.recipe.train.batch_size))
    with MemoryMeter(device.torch_device()) as memory, explaining_no_room(job.folder.path, _WHEN_FULL):
        give_back_at_once(True)
        with signals.interruptible(job.folder.path, job.steps_done):
            stepper, strategy = load_stepper(job, device.torch_device(), activity)
        give_back_at_once(device.type == "cpu" and planned.peak_bytes > planned.capacity_bytes / 8)
        auditor = Auditor(strategy, device, memory, job.folder)
        pacer = Pacer(job.recipe.output.save_every, job.steps, ends_within)
        evaluation_seconds = 0.0
        is_first = dist.get_rank() == 0
        tracked = TrackedRun(job.folder.path, job.identity, flat_settings(job.recipe), job.steps_done)
        with (
            tracking(job.recipe.output.trackers * is_first, tracked) as track,
            StepProgress(job.steps, job.steps_done, visible=is_first) as progress,
            yielding_to_transfers(device.type),
            sdpa_kernel(_STOCK_ATTENTION_BACKENDS),
        ):
            in_turn = itertools.pairwise(itertools.chain(_batches(job, rows), [[]]))
            for step, (batch, upcoming) in enumerate(in_turn, job.steps_done + 1):
                activity.beat(f"step {step}")
                started, rate = time.perf_counter(), learning_rate(job.recipe, step, job.steps)
                result = stepper.train(step, rows, batch, rate, upcoming)
                busy_seconds, seconds = activity.take_busy_seconds(), time.perf_counter() - started
                auditor.count_step(seconds, busy_seconds)
                if step in (job.steps_done + 1, job.steps) or step % INTERVAL == 0:
                    auditor.check(step, rows, batch)
                progress.show(step, result.loss, result.tokens, seconds, memory.peak_bytes())
                line = _metrics(step, result, rate, seconds)
                if eval_rows and _is_time_to_evaluate(job, rows, step):
                    activity.beat(f"evaluation after step {step}")
                    started = time.perf_counter()
                    line["eval_loss"] = stepper.evaluate(step, eval_rows)
                    activity.take_busy_seconds()
                    evaluation_seconds = time.perf_counter() - started
                    log.info("Evaluation loss after step %d: %.4f", step, line["eval_loss"])
                elif eval_rows and not evaluation_seconds:  # Until it is measured: half of training on as many rows.
                    evaluation_seconds = seconds / 2 * len(eval_rows) / len(batch)
                verdict = pacer.after_step(
                    step, seconds, evaluation_seconds * _is_time_to_evaluate(job, rows, step + 1)
                )
                if is_first:
                    job.folder.add_metrics(line, is_durable=verdict.saves)
                    track(line)
                if verdict.saves:
                    started = time.perf_counter()
                    saver.save_checkpoint(step, strategy, stepper.loss_scale)
                    pacer.count_save(time.perf_counter() - started)
                is_late = step == job.steps and not pacer.has_time_for_the_model()
                if verdict.stop_cause or is_late:
                    strategy.close()
                    raise Stopped(verdict.stop_cause or Stopped.TIME_LIMIT, job.folder.path, step, has_advanced=True)
        saver.save_model(strategy)
        if job.steps_done < job.steps:
            auditor.finish()
            log.info("%s", auditor.table())
        if is_first:
            job.folder.finish()
    strategy.close()
    sum_over_ranks([0])  # No rank returns before the folder is complete.


def _metrics(step: int, result: StepResult, rate: float, seconds: float) -> dict[str, Any]:
    line: dict[str, Any] = {"step": step, "loss": result.loss, "grad_norm": result.grad_norm, "lr": rate}
    line |= {"tokens": result.tokens, "targets": result.targets, "seconds": seconds}
    if result.router_loss is not None:
        line["router_loss"] = result.router_loss
    if result.grad_norm is None:
        line["skipped"] = True
        log.info("Step %d overflowed fp16 and was skipped; the loss scale is halved.", step)
    return line


def _is_time_to_evaluate(job: Job, rows: Rows, step: int) -> bool:
    train = job.recipe.train
    every = rows.steps_per_epoch(train.batch_size) if train.eval_every == "auto" else train.eval_every
    return step % every == 0 or step == job.steps


def load_stepper(job: Job, device: torch.device, activity: Activity) -> tuple[Stepper, Strategy]:
    activity.beat("loading")
    plan, blueprint, dtype = job.plan, job.blueprint, DTYPES[job.plan.precision]
    model = blueprint.build(dtype, trainable_dtype(plan.precision))
    initial = (
        TrainedValues(blueprint, model, job.weight_files, job.resumed, device)
        if job.resumed
        else InitialValues(blueprint, model, job.weight_files, job.recipe.train.seed, device)
    )
    if plan.liger:
        fuse(model, liger_kernels())
    trainee = Trainee(model, blueprint.traits, plan.precision, activity, plan.compile)
    trainee.recomputed, trainee.keeps_attention = plan.recompute, plan.keep_attention
    trainee.tiling = in_tiles if plan.tile else None
    trainee.pairing = Pairing() if plan.pair_layers else None
    if plan.offloads_activations:
        trainee.offload = HostOffload(device, plan.micro_batch_tokens * blueprint.traits.hidden_size)
    maker = _micro_batch_maker(job, device, activity)
    strategy = start_strategy(
        Setup(trainee, initial, plan, job.recipe.resolved_optimizer, job.recipe.train.clip, device, activity)
    )
    strategy.warm_up(maker.make(job.corpus, []))
    activity.take_busy_seconds()
    stepper = Stepper(strategy, maker, job.recipe.train)
    if job.resumed and isinstance(initial, TrainedValues):
        for slab in strategy.slabs():
            restore(slab, initial.saved, job.recipe.optimizer, activity.beat)
        if (manifest := job.resumed.manifest).precision == plan.precision:
            stepper.loss_scale.value, stepper.loss_scale.good_steps = manifest.loss_scale, manifest.steps_at_loss_scale
    return stepper, strategy


def _micro_batch_maker(job: Job, device: torch.device, activity: Activity) -> MicroBatchMaker:
    plan = job.plan
    # A group of its own even when it is every rank, so that its transfers do not queue behind the weights'.
    sharers = neighbours("rows", plan.layout.context, device) if plan.layout.context > 1 else None
    group, trades_heads = ContextGroup(sharers, activity.waiting), plan.strategy == "ulysses" and sharers is not None
    group.connect(device, trades_heads)
    kernel = make_kernel(plan.attention, device.type) if job.blueprint.traits.attention else None
    return MicroBatchMaker(group, kernel, device, trades_heads)


def _batches(job: Job, rows: Rows) -> Iterator[list[Row]]:
    """Those that are still to do."""
    train = job.recipe.train
    seed = train.seed if job.recipe.data.shuffle else None
    epoch, batch = (job.resumed.manifest.data.epoch, job.resumed.manifest.data.batch) if job.resumed else (0, 0)
    epochs = (rows.batches(train.batch_size, seed, number) for number in itertools.count(epoch))
    return itertools.islice(itertools.chain.from_iterable(epochs), batch, batch + job.steps - job.steps_done)
