"""The start-up check of attention kernels: drop those that fail on any rank, and take the fastest of the rest."""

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

# A kernel that the plan expected to be slower has to win by this much, so that noise does not decide.
_WORTH_SWITCHING = 0.95
# Past this many tokens on a rank, a kernel's speed no longer changes, and timing it would only take longer.
_MOST_TIMED_TOKENS = 32768
_REPEATS = 3


@dataclass(frozen=True)
class AttentionTrial:
    """Kernels to choose among, in the plan's order, and one micro-batch's attention to time them on."""

    kernels: tuple[str, ...]
    precision: Precision
    sites: tuple[AttentionSite, ...]
    lengths: tuple[int, ...]
    ring_ranks: int = 1

    @classmethod
    def of(cls, plan: Plan, choice: KernelChoice, traits: Traits, document_lengths: np.ndarray) -> "AttentionTrial":
        """Fill a micro-batch with documents as long as the one that the data's median token is in."""
        sites = tuple(site for name, site in traits.attention.items() if traits.layer_of(name) in choice.layers)
        ranks, lengths = plan.layout.context, np.sort(document_lengths).astype(np.int64)
        ring_ranks = 1 if plan.choice.uses_ulysses else ranks
        tokens = min(plan.micro_batch_tokens * ranks, _MOST_TIMED_TOKENS * ring_ranks)
        length = min(int(lengths[lengths.cumsum().searchsorted(lengths.sum() / 2)]), tokens)
        if plan.choice.uses_ulysses:
            own = [(site, kv_heads_per_rank(site.heads, site.num_kv_heads, ranks)) for site in sites]
            sites = tuple(
                replace(site, heads=site.heads // ranks, num_kv_heads=num_kv_heads) for site, num_kv_heads in own
            )
        return cls(choice.candidates, plan.precision, sites, (length,) * (tokens // length), ring_ranks)


def choose_attention_kernel(own: Device, trial: AttentionTrial, beat: Callable[[], None]) -> str:
    """Pick the fastest kernel that works. Every rank calls this, and all get the same kernel or refusal."""
    seconds: dict[str, float] = {}
    problems = []
    is_race = sum(not KERNELS[name].is_reserve for name in trial.kernels) > 1
    for name in trial.kernels:
        if seconds and KERNELS[name].is_reserve:
            break
        beat()
        reports = gather_from_ranks(_try_kernel(own, trial, name, is_race))
        if problem := next((problem for problem, _ in reports if problem), None):
            problems.append(problem)
        else:
            seconds[name] = max(taken for _, taken in reports)
    if not seconds:
        # Where all fail, the first may have left the device unusable for the others.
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


def _try_kernel(own: Device, trial: AttentionTrial, name: str, is_timed: bool) -> tuple[str | None, float]:
    """Return what is wrong with a kernel on this rank, and its time."""
    dtype, device, seconds = DTYPES[trial.precision], own.torch_device(), 0.0

    def check_and_time() -> float:
        nonlocal seconds
        hardest = max(trial.sites, key=lambda site: (site.softcap, site.head_dim))
        error = attention_error(name, hardest, dtype, device)
        if is_timed:
            seconds = attention_seconds(make_kernel(name, device.type), trial, device)
        return error

    return kernel_problem(f"{name} attention", check_and_time, own, dtype), seconds


def attention_seconds(kernel: Kernel, trial: AttentionTrial, device: torch.device) -> float:
    """Time one rank's attention in all layers, forward and backward, without its transfers."""
    shares, total = zigzag_shards(trial.lengths, trial.ring_ranks), 0.0
    # Past a ring's first round, all are alike.
    rounds = {0: 1, 1: trial.ring_ranks - 1} if trial.ring_ranks > 1 else {0: 1}
    for site, layers in Counter(trial.sites).items():
        make = partial(torch.randn, dtype=DTYPES[trial.precision], device=device)
        q, k = (make(max(map(shard_length, shares)), heads, site.head_dim) for heads in (site.heads, site.num_kv_heads))
        scoring = Scoring(site.head_dim**-0.5, 30.0 if site.softcap else None, 0.1 if site.dropout else 0.0)
        for turn, count in rounds.items():
            calls = find_blocks(shares[0], shares[-turn], site.window, device, kernel.has_window)
            # The first time also compiles, or builds cuDNN's plans.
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
