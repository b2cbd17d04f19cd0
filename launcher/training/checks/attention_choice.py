"""The start-up check of attention kernels: drop any that fails on any rank, and choose the fastest of the rest."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from launcher.errors import Refusal
from launcher.hardware.devices import DTYPES, Device
from launcher.kernels.attention.backends import KERNELS, make_kernel
from launcher.kernels.attention.backends.base import Kernel, Scoring
from launcher.kernels.attention.blocks import Blocks, find_blocks
from launcher.kernels.attention.ulysses import kv_heads_per_rank
from launcher.kernels.comparing import OTHER_SETUP, kernel_problem
from launcher.model.traits import AttentionSite, Traits
from launcher.parallel.collectives import gather_from_ranks
from launcher.parallel.plans import KernelChoice, Plan, Precision
from launcher.parallel.sequence_shards import shard_length, zigzag_shards
from launcher.training.checks.kernel_checks import attention_error

log = logging.getLogger(__name__)

# The kernels are tried in order of preference. A later kernel is chosen only if its time is below this fraction of the
# time of the current choice. The margin keeps timing noise from deciding the choice.
_WORTH_SWITCHING = 0.95
# Kernels are timed on at most this many tokens per rank. Their throughput does not change beyond that.
_MOST_TIMED_TOKENS = 32768
_REPEATS = 3


@dataclass(frozen=True)
class AttentionTrial:
    """The candidate attention kernels, most preferred first, and a typical micro-batch to time them on."""

    kernels: tuple[str, ...]
    precision: Precision
    sites: tuple[AttentionSite, ...]
    lengths: tuple[int, ...]
    ring_ranks: int = 1

    @classmethod
    def of(cls, plan: Plan, choice: KernelChoice, traits: Traits, document_lengths: np.ndarray) -> "AttentionTrial":
        """Build the inputs for timing the attention kernels, as a micro-batch of equally long documents.

        The length is the dataset's token-weighted median: half of all tokens are in documents of at most that length.
        """
        sites = tuple(site for name, site in traits.attention.items() if traits.layer_of(name) in choice.layers)
        ranks = plan.layout.context
        ring_ranks = 1 if plan.choice.uses_ulysses else ranks
        tokens = min(plan.micro_batch_tokens * ranks, _MOST_TIMED_TOKENS * ring_ranks)
        lengths = np.sort(document_lengths).astype(np.int64)
        median_length = int(lengths[lengths.cumsum().searchsorted(lengths.sum() / 2)])
        length = min(median_length, tokens)
        if plan.choice.uses_ulysses:
            sites = tuple(_head_shard(site, ranks) for site in sites)
        return cls(
            kernels=choice.candidates,
            precision=plan.precision,
            sites=sites,
            lengths=(length,) * (tokens // length),
            ring_ranks=ring_ranks,
        )


def _head_shard(site: AttentionSite, ranks: int) -> AttentionSite:
    """Return the attention layer `site` with the query and KV head counts that each rank has under Ulysses."""
    num_kv_heads = kv_heads_per_rank(site.heads, site.num_kv_heads, ranks)
    return replace(site, heads=site.heads // ranks, num_kv_heads=num_kv_heads)


def choose_attention_kernel(device: Device, trial: AttentionTrial, beat: Callable[[], None]) -> str:
    """Return the name of the fastest attention kernel that works on every rank.

    Every rank must call this. All ranks return the same name, or raise the same `Refusal` if no kernel works.
    """
    seconds: dict[str, float] = {}
    problems = []
    is_timed = sum(not KERNELS[name].is_reserve for name in trial.kernels) > 1
    for name in trial.kernels:
        if seconds and KERNELS[name].is_reserve:
            break
        beat()
        reports = gather_from_ranks(_try_kernel(device, trial, name, is_timed))
        if problem := next((problem for problem, _ in reports if problem), None):
            problems.append(problem)
        else:
            seconds[name] = max(taken for _, taken in reports)
    if not seconds:
        # Report only the first kernel's failure. That failure may have left the device unusable, and so caused the
        # later failures.
        other = "torch" if len(trial.kernels) > 1 else "auto"
        raise Refusal("devices", f"{problems[0]}\n  Try model.attention={other}, {OTHER_SETUP}")
    chosen = next(iter(seconds))
    for name in seconds:
        if seconds[name] < _WORTH_SWITCHING * seconds[chosen]:
            chosen = name
    for problem in problems:
        log.warning("%s\n  The %s kernel is used in its place.", problem, chosen)
    if len(seconds) > 1:
        times = ", ".join(f"{name} {taken * 1000:,.1f} ms" for name, taken in seconds.items())
        log.info("Attention runs on the %s kernel. For a micro-batch, each took: %s.", chosen, times)
    return chosen


def _try_kernel(device: Device, trial: AttentionTrial, name: str, is_timed: bool) -> tuple[str | None, float]:
    """Check an attention kernel on this rank, and return (error message, seconds taken).

    The message is None if the kernel works. The seconds are 0 unless `is_timed` is true.
    """
    dtype = DTYPES[trial.precision]
    torch_device = device.torch_device()
    seconds = 0.0

    def check_and_time() -> float:
        nonlocal seconds
        hardest = max(trial.sites, key=lambda site: (site.softcap, site.head_dim))
        error = attention_error(name, hardest, dtype, torch_device)
        if is_timed:
            seconds = attention_seconds(make_kernel(name, torch_device.type), trial, torch_device)
        return error

    return kernel_problem(f"{name} attention", check_and_time, device, dtype), seconds


def attention_seconds(kernel: Kernel, trial: AttentionTrial, device: torch.device) -> float:
    """Time one rank's attention over all layers, forward and backward, without the communication."""
    shards = zigzag_shards(trial.lengths, trial.ring_ranks)
    total = 0.0
    # The rounds of ring attention to time, as {round: multiplier for its time}. All rounds after round 0 cost the same,
    # so round 1 stands in for them all. With 4 ranks, this is {0: 1, 1: 3}.
    rounds = {0: 1, 1: trial.ring_ranks - 1} if trial.ring_ranks > 1 else {0: 1}
    for site, layers in Counter(trial.sites).items():
        make = partial(torch.randn, dtype=DTYPES[trial.precision], device=device)
        q, k = (make(max(map(shard_length, shards)), heads, site.head_dim) for heads in (site.heads, site.num_kv_heads))
        scoring = Scoring(site.head_dim**-0.5, 30.0 if site.softcap else None, 0.1 if site.dropout else 0.0)
        for turn, count in rounds.items():
            calls = find_blocks(shards[0], shards[-turn], site.window, device, kernel.has_window)
            # Take the fastest of several runs, since the first run also compiles the kernel or builds cuDNN's execution
            # plans.
            total += layers * count * min(_time_calls(kernel, calls, q, k, scoring) for _ in range(_REPEATS))
    return total


def _time_calls(kernel: Kernel, calls: list[Blocks], q: torch.Tensor, k: torch.Tensor, scoring: Scoring) -> float:
    backend = torch.get_device_module(q.device)
    backend.synchronize()
    started = time.perf_counter()
    for blocks in calls:
        queries, keys = blocks.queries.take(q), blocks.keys.take(k)
        result = kernel.forward(queries, keys, keys, blocks.sequences, scoring)
        kernel.backward(queries, queries, keys, keys, result, blocks.sequences, scoring)
    backend.synchronize()
    return time.perf_counter() - started
