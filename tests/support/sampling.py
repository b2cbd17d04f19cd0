"""Probes of how a run generates replies between its steps."""

import gc
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import torch
import torch.distributed as dist

from launcher.errors import RunFailed
from launcher.planning.sampling import SamplingCosts
from launcher.results.generation import decoder
from launcher.training import save_policy
from launcher.training.sampling.sampler import RankSampler
from tests.support import probes


@contextmanager
def streamed():
    """Leave room for one layer and one reply. Yields the collectives of the first round."""
    plan, replies, first = SamplingCosts.plan, RankSampler.replies, []

    def without_room(*args):
        return replace(plan(*args), resident_layers=1, cache_bytes=1)

    def recorded(*args):
        with nullcontext([]) if first else probes.collectives() as seen:
            result = replies(*args)
        first.extend(seen)
        return result

    with patch.object(SamplingCosts, "plan", without_room), patch.object(RankSampler, "replies", recorded):
        yield first


@contextmanager
def failing_on_the_last_rank():
    """While layers are streamed, the last rank fails to choose its third token."""
    choose, calls = decoder.choose_tokens, []

    def choose_or_fail(*args):
        calls.append(None)
        if len(calls) == 3 and dist.get_rank() == dist.get_world_size() - 1:
            raise RunFailed("no token could be chosen.")
        return choose(*args)

    with streamed(), patch.object(decoder, "choose_tokens", choose_or_fail):
        yield calls


@contextmanager
def with_slow_steps():
    """Any work since the last save counts as too much to lose."""
    with patch.object(save_policy, "_LITTLE_WORK_SECONDS", 0):
        yield


@contextmanager
def copied_bytes():
    """For the last round: the bytes of the copy's parameters that are not the engine's, and how many outlive it."""
    fill, replies, found, fresh = RankSampler._fill, RankSampler.replies, {}, []

    def measured_fill(sampler, model):
        stream = fill(sampler, model)
        held = {weight.untyped_storage().data_ptr() for weight in sampler._engine.resident_weights()}
        own = [weight for weight in model.parameters() if weight.untyped_storage().data_ptr() not in held]
        found["copied"] = sum(weight.nbytes for weight in own)
        fresh[:] = [torch.multiprocessing.reductions.StorageWeakRef(weight.untyped_storage()) for weight in own]
        return stream

    def measured_replies(*args):
        gc.disable()
        try:
            result = replies(*args)
            found["left"] = sum(not storage.expired() for storage in fresh)
        finally:
            gc.enable()
        return result

    with patch.object(RankSampler, "_fill", measured_fill), patch.object(RankSampler, "replies", measured_replies):
        yield found
