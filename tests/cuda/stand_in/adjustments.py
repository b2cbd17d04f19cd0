"""What shardfit needs where every value read from a device is zero. Importing this installs it.

A function that uses the device still runs the real one, for its launches and waits, and then gives an answer that a
card might. The last few functions skip slow work on the host whose result cannot matter here.
"""

import hashlib
import os
import sys
from functools import partial

import torch
from torch.distributed.pipelining import PipelineStage
from triton.runtime.autotuner import Autotuner

from launcher.engines import zero3
from launcher.kernels import comparing
from launcher.kernels.grouped import Grouping
from launcher.model.vision import tower
from launcher.model.vision.placing import BatchImages
from launcher.model.weights import initial
from launcher.parallel.expert_group import IMBALANCE, ExpertGroup
from launcher.results.generation import decoder
from launcher.training.checks import attention_choice, audit, kernel_checks, links
from launcher.training.saving import Saver
from launcher.utils import digests
from tests.cuda.stand_in.known_integers import KnownIntegers, KnownMask
from tests.cuda.stand_in.recording import marked


def around(owner):
    """Put a function in place of its namesake in `owner`. It gets that one as its first argument."""

    def install(replacement):
        if real := getattr(owner, replacement.__name__, None):
            setattr(owner, replacement.__name__, lambda *args, **kwargs: replacement(real, *args, **kwargs))

    return install


@around(comparing)
def is_rounding(real, error, dtype):
    """A kernel fails its check only by raising an error."""
    return True


@around(ExpertGroup)
def exchange_counts(real, group, rows, goes_to):
    """The first rank gets as many rows as a plan has room for, and each token goes to as many ranks as it can."""
    real(group, rows, goes_to)
    choices, tokens = sys._getframe(2).f_locals["ids"].numel(), goes_to.shape[1]
    most = int(IMBALANCE * choices / group.size)
    by_owner = [most, *_even_ends(choices - most, group.size - 1).diff().tolist()]
    by_expert = torch.cat([_even_ends(count, len(rows) // group.size).diff() for count in by_owner])
    return by_expert.repeat(group.size, 1), torch.tensor(by_owner).clamp(max=tokens).repeat(group.size, 1)


def _even_bounds(grouping):
    """The routers spread their choices evenly."""
    grouping.ends.tolist()
    return _even_ends(len(grouping.experts), len(grouping.ends)).tolist()


Grouping.bounds.func = _even_bounds


def _even_ends(total, parts):
    return torch.arange(parts + 1) * total // parts


@around(tower)
def record(real, *args):
    return _as_stock_tower(real, *args)


@around(tower)
def _checkpointed(real, forward, /, *args, **kwargs):
    """The backward pass runs a block again, outside `record`."""
    return real(partial(_as_stock_tower, forward), *args, **kwargs)


def _as_stock_tower(function, /, *args, **kwargs):
    """Run transformers' code for images with true integers, and mark it in the log."""
    with KnownIntegers(), marked("tower"):
        return function(*args, **kwargs)


@around(tower)
def to_device(real, tensor, device):
    """Remember the integers that are uploaded for the tower."""
    with KnownIntegers():
        return real(tensor, device)


@around(BatchImages)
def __init__(real, images, pieces, is_image_token, *others):
    """A decoder may index its hidden states with the mask of the image tokens."""
    real(images, pieces, is_image_token, *others)
    if images.is_image_token.is_cuda:
        images.is_image_token = KnownMask.of(images.is_image_token, is_image_token)


@around(PipelineStage)
def _warmup_backward_result(real, *args, **kwargs):
    """From torch 2.13 on, the stages vote on whether their shapes are known. They are."""
    vote = real(*args, **kwargs)
    return torch.ones(1, dtype=vote.dtype).to(vote.device)  # A small copy to the device reads back.


@around(zero3)
def _start_deepspeed(real, device_type):
    """DeepSpeed compares the ranks' order of modules through the device. The NCCL log shows that too."""
    deepspeed = real(device_type)
    deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda numbers: None
    return deepspeed


@around(links)
def _check_sum(real, *args):
    real(*args)


@around(attention_choice)
def attention_seconds(real, *args):
    """All kernels tie, so the plan's order decides."""
    real(*args)
    return 1.0


@around(audit.Auditor)
def _lost_tokens(real, auditor):
    real(auditor)


@around(decoder)
def choose_tokens(real, logits, *args):
    """No reply ends before its limit."""
    return [5] * len(real(logits, *args))


@around(Autotuner)
def __init__(real, tuner, kernel, names, configs, *args, **kwargs):  # noqa: F811
    """Compile only a kernel's first setting. With nothing to time, the others would only take minutes."""
    real(tuner, kernel, names, configs[:1], *args, **kwargs)


@around(Saver)
def save_checkpoint(real, *args, **kwargs):
    if os.environ["STAND_IN_SAVES"] == "1":
        real(*args, **kwargs)


@around(Saver)
def save_model(real, *args, **kwargs):
    if os.environ["STAND_IN_SAVES"] == "1":
        real(*args, **kwargs)


@around(kernel_checks)
def _plain_attention(real, lengths, heads, head_dim, scoring, window, dtype):
    """The host's reference for an attention kernel is never judged, so it needs only the right shapes and types."""
    q, k, v = (torch.ones(sum(lengths), count, head_dim, dtype=dtype) for count in (heads, 2, 2))
    return [q, k, v], q, [tensor.float() for tensor in (q, q, k, v)]


@around(initial)
def row_norms(real, weight):
    """The rows of a weight on the host are all alike, so the first stands for the rest."""
    return real(weight) if weight.is_cuda else real(weight[:1]).repeat(len(weight))


@around(digests)
def _sha256(real, file):
    """A file that is mostly a hole is known by its first mebibyte, which spares hashing gigabytes of zeros."""
    status = file.stat()
    if 512 * status.st_blocks > status.st_size / 100:
        return real(file)
    with file.open("rb") as stream:
        return hashlib.sha256(stream.read(2**20)).hexdigest()
