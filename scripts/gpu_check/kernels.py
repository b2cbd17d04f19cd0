"""Every kernel against plain arithmetic, and the speed of each attention kernel."""

import time
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch

from launcher import load_recipe
from launcher.kernels import (
    CROSS_ENTROPY,
    DEQUANTIZATION,
    GATE,
    GROUPED_MATMUL,
    KAHAN_UPDATE,
    LIGER,
    OFFSET_NORM,
    ROTARY,
    TRITON,
)
from launcher.kernels.attention.backends import KernelNeeds, make_kernel, obstacle, share_of_peak
from launcher.kernels.attention.backends.base import Scoring
from launcher.kernels.attention.backends.packages import PACKAGES, is_installed
from launcher.kernels.attention.ring import RingAttention
from launcher.kernels.comparing import error_limit, worst_distance
from launcher.kernels.grouped import GROUPED_MATMULS, Grouping
from launcher.kernels.recurrent.operations import RecurrentSite
from launcher.model.forward.logits import LogitRule
from launcher.model.traits import AttentionSite
from launcher.model.weights.formats.four_bit import FourBit
from launcher.model.weights.formats.storage import Fp8Storage, Mxfp4Storage
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.sequence_shards import contiguous_shards
from launcher.training.checks.attention_choice import AttentionTrial, attention_seconds
from launcher.training.checks.fused_choice import fused_error
from launcher.training.checks.kernel_checks import KernelsInUse, attention_error, check_kernels
from launcher.training.checks.recurrent_choice import recurrent_error
from scripts.gpu_check import parity
from scripts.gpu_check.rig import Checks, Figures, Missed, Rig, Skipped
from tests.support.outcomes import Case

_LLAMA = AttentionSite(heads=32, num_kv_heads=8, head_dim=128, window=None, softcap=False, dropout=False)
_GEMMA_2 = AttentionSite(heads=16, num_kv_heads=8, head_dim=256, window=None, softcap=True, dropout=False)
_QWEN_3_5, _NEMOTRON = (f"transformers.models.{name}.modeling_{name}" for name in ("qwen3_5", "nemotron_h"))
_RECURRENT = (
    RecurrentSite("causal_conv1d_fn", _QWEN_3_5, ((8192,), (8192, 4)), "silu"),
    RecurrentSite("torch_chunk_gated_delta_rule", _QWEN_3_5, ((16, 128), (16, 128), (32, 128), (32,), (32,))),
    RecurrentSite("mamba2_chunk_scan", _NEMOTRON, ((64, 64), (64,), (8, 128), (8, 128), (64,), (64,))),
)
_FUSED = ("torch-cpu", "torch-flash", "cudnn", "torch-efficient", *PACKAGES)


def kernels(rig: Rig) -> Checks:
    optimizer = load_recipe(None, ["model.name=none"]).optimizer
    plain = KernelsInUse(rig.precision, LogitRule())
    others = {
        "loss, RMS norm and LoRA linear": plain,
        "capped loss": replace(plain, logits=LogitRule(cap=30.0)),
        **{
            name: replace(plain, optimizer=optimizer.model_copy(update={"name": name}))
            for name in ("adamw", "adamw8bit", "lion", "sgd")
        },
        "adamw in pure bf16": replace(plain, precision="bf16-pure", optimizer=optimizer),
        "4-bit product": replace(plain, quantizes=True),
        "FP8 weights": replace(plain, storage=Fp8Storage((128, 128))),
        "MXFP4 weights": replace(plain, storage=Mxfp4Storage()),
        "host offload": replace(plain, offloads_activations=True),
    }
    capped, pure = others["capped loss"], others["adamw in pure bf16"]
    formats = {"4-bit": FourBit, "FP8": Fp8Storage((128, 128)).make_format, "MXFP4": Mxfp4Storage().make_format}
    fused = {
        "Liger's gates": (GATE, LIGER, plain),
        **{f"Triton {name}": (name, TRITON, plain) for name in (OFFSET_NORM, ROTARY, CROSS_ENTROPY)},
        "Triton cross-entropy, capped": (CROSS_ENTROPY, TRITON, capped),
        "Triton Kahan update": (KAHAN_UPDATE, TRITON, pure),
        **{
            f"Triton {name} experts": (DEQUANTIZATION, TRITON, replace(plain, make_format=make))
            for name, make in formats.items()
        },
    }
    return {
        **{f"{name} attention": partial(_attention, rig, name, _LLAMA) for name in (*_FUSED, "tiled")},
        **{site.operation.title: partial(_recurrent, rig, site) for site in _RECURRENT},
        **{name: partial(_other, rig, arithmetic) for name, arithmetic in others.items()},
        **{name: partial(_fused, rig, *settings) for name, settings in fused.items()},
        **{f"{GROUPED_MATMUL} by {name}": partial(_grouped, rig, name, plain) for name in GROUPED_MATMULS},
        "cudnn attention, a ragged long block": partial(_cut_block, rig),
        **{f"{name} attention, capped": partial(_attention, rig, name, _GEMMA_2) for name in PACKAGES},
        **{f"{name} attention, dropout": partial(_dropout, rig, name) for name in ("torch-flash", "tiled")},
    }


def compiled(rig: Rig) -> Checks:
    """The kernels that take minutes to compile, which would keep the other sections from running."""
    return {
        "flex attention, capped": partial(_attention, rig, "flex", _GEMMA_2),
        **parity.checks(
            rig, {"Gemma 2's capped scores": Case(1, "strategy=ddp train.recompute=full", "gemma2", "lora", steps=1)}
        ),
        "torch.compile": partial(_other, rig, KernelsInUse(rig.precision, LogitRule(), compiles=True)),
        "flex attention, dropout": partial(_dropout, rig, "flex"),
    }


def _require(rig: Rig, name: str, site: AttentionSite) -> None:
    needs = KernelNeeds(rig.hardware.oldest_capability, True, site.head_dim, site.softcap, site.dropout)
    if reason := obstacle(name, needs):
        raise Skipped(f"it {reason}")
    if name in PACKAGES and not is_installed(name):
        raise Skipped(f"{PACKAGES[name].title} is not installed")


def _attention(rig: Rig, name: str, site: AttentionSite) -> Figures:
    """The speed is of one causal sequence, forward and backward. The planner's assumption stands beside it."""
    _require(rig, name, site)
    error = attention_error(name, site, rig.dtype, rig.device)
    figures: Figures = {"error": round(error, 5)}
    if not error < error_limit(rig.dtype):
        raise Missed(f"it is off by {error:.1%} from plain arithmetic", figures)
    length, card = 32 if rig.is_rehearsal else 16384, rig.hardware.devices[0]
    trial = AttentionTrial((name,), rig.precision, (site,), (length,))
    seconds = attention_seconds(make_kernel(name, card.type), trial, rig.device)
    flops = 3.5 * 2 * length**2 * site.heads * site.head_dim / seconds
    figures |= {"teraflops": round(flops / 1e12, 3), "share_of_peak": round(flops / card.speed.half_flops, 3)}
    return figures | {"assumed_share": card.capability and share_of_peak(name, card.capability)}


def _recurrent(rig: Rig, site: RecurrentSite) -> Figures:
    operation = site.operation
    if rig.is_rehearsal or not find_spec(operation.kernel_path[0].partition(".")[0]):
        raise Skipped(f"it needs a GPU and {operation.package.title}")
    figures: Figures = {"error": round(error := recurrent_error(site, rig.dtype, rig.device), 5)}
    if not error < error_limit(rig.dtype):
        raise Missed(f"it is off by {error:.1%} from the plain code", figures)
    return figures


def _dropout(rig: Rig, name: str) -> Figures:
    """With one-hot values the output is the weights that were kept, and the values' gradient must follow from them."""
    _require(rig, name, replace(_LLAMA, dropout=True))
    tokens, rate, options = 64, 0.25, {"dtype": rig.dtype, "device": rig.device}
    q, k = (torch.randn(tokens, 4, tokens, **options) for _ in range(2))
    v = torch.eye(tokens, **options)[:, None].repeat(1, 4, 1).requires_grad_()
    attention = RingAttention(contiguous_shards([tokens], 1), ContextGroup(), make_kernel(name, rig.device.type))
    kept, push = attention(q, k, v, Scoring(0.05, dropout=rate)), torch.randn_like(q)
    (found,) = torch.autograd.grad(kept, v, push)
    expected = torch.einsum("qhk,qhd->khd", kept.detach().float(), push.float())
    dropped = 1 - int((kept > 0).sum()) / (4 * tokens * (tokens + 1) / 2)
    figures = {"dropped": round(dropped, 3), "error": round(float((found - expected).norm() / expected.norm()), 5)}
    if not (abs(dropped - rate) < 0.03 and figures["error"] < error_limit(rig.dtype)):
        raise Missed(f"it should drop {rate:.0%}, and the same weights in both passes", figures)
    return figures


def _fused(rig: Rig, operation: str, name: str, used: KernelsInUse) -> Figures:
    if name in (LIGER, TRITON) and (rig.is_rehearsal or rig.precision == "fp16"):
        raise Skipped("it needs an Ampere card or later")
    figures: Figures = {"error": round(error := fused_error(operation, name, used, rig.device), 5)}
    if not error < error_limit(rig.dtype):
        raise Missed(f"it is off by {error:.1%} from plain arithmetic", figures)
    return figures


def _grouped(rig: Rig, name: str, used: KernelsInUse) -> Figures:
    """The speed is of Qwen3-30B-A3B's first projection, on 4,096 tokens that are spread evenly over its experts."""
    figures = _fused(rig, GROUPED_MATMUL, name, used)
    experts, each, inputs, outputs = (4, 8, 16, 16) if rig.is_rehearsal else (128, 256, 2048, 1536)
    rows = torch.randn(experts * each, inputs, dtype=rig.dtype, device=rig.device)
    matrices = torch.randn(experts, outputs, inputs, dtype=rig.dtype, device=rig.device).mT
    numbers = torch.arange(experts, device=rig.device)
    grouping, seconds = Grouping(numbers.repeat_interleave(each), ((numbers + 1) * each).int()), []
    for _ in range(5):
        started = time.perf_counter()
        GROUPED_MATMULS[name].multiply(rows, matrices, grouping)[-1, -1].item()
        seconds.append(time.perf_counter() - started)
    return figures | {"teraflops": round(2 * rows.numel() * outputs / min(seconds) / 1e12, 3)}


def _cut_block(rig: Rig) -> Figures:
    """A document that cuDNN and flash share, against flash alone."""
    _require(rig, "cudnn", _LLAMA)
    tokens, results = 17001, []
    *inputs, push = (torch.randn(tokens, heads, 128, dtype=rig.dtype, device=rig.device) for heads in (4, 2, 2, 4))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    for name in ("cudnn", "torch-flash"):
        attention = RingAttention(contiguous_shards([tokens], 1), ContextGroup(), make_kernel(name, rig.device.type))
        out = attention(*inputs, Scoring(128**-0.5))
        results.append([tensor.float().cpu() for tensor in (out, *torch.autograd.grad(out, inputs, push))])
    figures: Figures = {"error": round(error := worst_distance(*results), 5)}
    if not error < error_limit(rig.dtype):
        raise Missed(f"it is off by {error:.1%} from flash", figures)
    return figures


def _other(rig: Rig, arithmetic: KernelsInUse) -> Figures:
    if rig.is_rehearsal and arithmetic.compiles:
        raise Skipped("a rehearsal compiles nothing")
    if rig.precision == "fp16" and arithmetic.precision == "bf16-pure":
        raise Skipped("it needs an Ampere card or later")
    if problem := check_kernels(rig.hardware.devices[0], arithmetic):
        raise RuntimeError(problem)
    return {}
