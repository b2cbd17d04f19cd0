"""Compares each kernel that a job will use with plain PyTorch. A broken kernel may silently give wrong numbers."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from launcher.engines.optim.optimizers import make_optimizer, set_learning_rate, step_if_finite
from launcher.hardware.devices import DTYPES, Device, trainable_dtype
from launcher.kernels.attention.backends import make_kernel
from launcher.kernels.attention.backends.base import Scoring
from launcher.kernels.attention.ring import RingAttention
from launcher.kernels.comparing import (
    OTHER_SETUP,
    function_error,
    kernel_problem,
    random_inputs,
    relative_error,
    worst,
    worst_distance,
)
from launcher.kernels.gates import plain_gate
from launcher.kernels.lora import FrozenLinear, lora_linear
from launcher.kernels.norms import plain_norm, torch_norm
from launcher.model.forward.logits import LogitRule
from launcher.model.memory.offloading import HostOffload
from launcher.model.traits import AttentionSite
from launcher.model.weights.formats.base import WeightFormat
from launcher.model.weights.formats.four_bit import FourBit
from launcher.model.weights.formats.fp8 import Fp8
from launcher.model.weights.formats.modules import QuantizedLinear
from launcher.model.weights.formats.storage import Storage
from launcher.objectives.cross_entropy import summed_loss
from launcher.objectives.log_probs import target_log_probs
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.plans import Precision
from launcher.parallel.sequence_shards import EARLY, LATE, TokenRange, shard_length
from launcher.recipe.schema import OptimizerSection
from launcher.utils.libraries import load_bitsandbytes

# The attention check's input has one long document, which is split into two halves. These constants give the number of
# tokens in each half. On a GPU, a half is long enough to span several kernel tiles and for the cuDNN kernel to be used.
_RANGE_LENGTH_ON_CPU = 23
_RANGE_LENGTH_ON_GPU = 1024
_SHORT_DOCUMENTS = (1, 27)


@dataclass(frozen=True)
class KernelsInUse:
    """The job's settings that decide which kernels are checked at start-up, and with what inputs.

    This class does not cover operations that have several kernels to choose from, such as attention. `Plan.kernels`
    lists the candidate kernels for those operations.
    """

    precision: Precision
    logits: LogitRule
    optimizer: OptimizerSection | None = None
    compiles: bool = False
    offloads_activations: bool = False
    quantizes: bool = False
    # The checkpoint's quantized format, such as FP8, if the weights stay in that format during training.
    storage: Storage | None = None
    # A function that takes a weight's shape and dtype, and returns the weight's quantized format, such as a `FourBit`.
    # This field is None if no weight is quantized.
    make_format: Callable[..., WeightFormat] | None = None


def check_kernels(device: Device, used: KernelsInUse) -> str | None:
    """Check the kernels in use. Returns a message with the first failure and what to try, or None if all pass."""
    dtype = DTYPES[used.precision]
    torch_device = device.torch_device()
    # Each check's name, the function that measures its error, whether this job needs it, and a setting to try.
    checks: list[tuple[str, Callable[..., float], object, str]] = [
        ("loss", loss_error, True, ""),
        ("optimizer", optimizer_error, used.optimizer, "another optimizer.name, "),
        ("4-bit", _quantized_error, used.quantizes, "another bitsandbytes, method=lora, "),
        ("dequantizing", _dequantizing_error, used.storage, "method=qlora, "),
        ("RMS norm", _norm_error, True, ""),
        ("LoRA", _lora_error, True, ""),
        ("compiled", _compiled_error, used.compiles, "train.compile=false, "),
        ("host offload", _offload_error, used.offloads_activations, "strategy.offload=none, "),
    ]
    for name, measure, is_used, advice in checks:
        if not is_used:
            continue
        if problem := kernel_problem(name, partial(measure, used, dtype, torch_device), device, dtype):
            return f"{problem}\n  Try {advice}{OTHER_SETUP}"
    return None


def attention_error(kernel: str, site: AttentionSite, dtype: torch.dtype, device: torch.device) -> float:
    """Return an attention kernel's worst relative error, with and without a sliding window.

    The test input is a packed sequence of three documents. The first document is split into two halves, as ring
    attention would split it. So the test covers both causal attention within a half, and attention from the second half
    to the first.
    """
    half = _RANGE_LENGTH_ON_CPU if device.type == "cpu" else _RANGE_LENGTH_ON_GPU
    shard = [
        TokenRange(document=0, start=0, stop=half, offset=0, part=EARLY),
        TokenRange(document=0, start=half, stop=2 * half, offset=half, part=LATE),
    ]
    for document, length in enumerate(_SHORT_DOCUMENTS, 1):
        shard.append(TokenRange(document=document, start=0, stop=length, offset=shard_length(shard), part=LATE))
    lengths = (2 * half, *_SHORT_DOCUMENTS)
    attention = RingAttention([shard], ContextGroup(), make_kernel(kernel, device.type))
    heads = 2 * min(2, site.heads // site.num_kv_heads)
    scoring = Scoring(scale=site.head_dim**-0.5, softcap=2.0 if site.softcap else None)
    errors = []
    for window in (None, half - 3):
        values, out_grad, expected = _plain_attention(lengths, heads, site.head_dim, scoring, window, dtype)
        q, k, v = inputs = [value.to(device, copy=True).requires_grad_() for value in values]
        out = attention(q, k, v, scoring, window)
        errors.append(worst_distance([out, *torch.autograd.grad(out, inputs, out_grad.to(device))], expected))
    return worst(errors)


@lru_cache(maxsize=2)  # Cached because every candidate attention kernel is compared with the same reference results.
def _plain_attention(
    lengths: tuple[int, ...], heads: int, head_dim: int, scoring: Scoring, window: int | None, dtype: torch.dtype
) -> tuple[list[Tensor], Tensor, list[Tensor]]:
    """Draw random attention inputs, and compute the reference results in plain PyTorch.

    Returns [q, k, v], the output's gradient, and the reference [out, dq, dk, dv]. k and v have two heads.
    """
    tokens = sum(lengths)
    *values, out_grad = (torch.randn(tokens, count, head_dim).to(dtype) for count in (heads, 2, 2, heads))
    reference_inputs = [value.float().clone().requires_grad_() for value in values]
    q, k, v = (tensor.repeat_interleave(heads // tensor.shape[1], 1).transpose(0, 1) for tensor in reference_inputs)
    scores = q @ k.mT * scoring.scale
    scores = scoring.softcap * torch.tanh(scores / scoring.softcap) if scoring.softcap else scores
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    distance = torch.arange(tokens)[:, None] - torch.arange(tokens)
    is_seen = (document[:, None] == document) & (distance >= 0) & (distance < (window or tokens))
    out = (scores.masked_fill(~is_seen, -torch.inf).softmax(-1) @ v).transpose(0, 1)
    return values, out_grad, [out.detach(), *torch.autograd.grad(out, reference_inputs, out_grad.float())]


def loss_error(used: KernelsInUse, dtype: torch.dtype, device: torch.device, is_fused: bool = False) -> float:
    """Return the worst relative error of the chunked cross-entropy over four cases.

    The output head is either frozen or trained, and the loss is either summed or per token.
    """
    cases = itertools.product((False, True), repeat=2)
    return worst([_head_error(used, dtype, device, is_fused, *case) for case in cases])


def _head_error(
    used: KernelsInUse, dtype: torch.dtype, device: torch.device, is_fused: bool, is_trained: bool, is_per_token: bool
) -> float:
    rule = used.logits
    targets = torch.randint(203, (50,))
    inputs, reference_inputs = random_inputs([(50, 16), (203, 16)], dtype, device)
    head = nn.Linear(16, 203, bias=False, device="meta")
    head.weight = inputs[1] = nn.Parameter(inputs[1].detach(), is_trained)
    logits = reference_inputs[0] / 4 @ reference_inputs[1].T * rule.scale
    logits = rule.cap * torch.tanh(logits / rule.cap) if rule.cap else logits
    token_losses = nn.functional.cross_entropy(logits, targets, reduction="none")
    chunked_loss = target_log_probs if is_per_token else summed_loss
    actual = chunked_loss(inputs[0] / 4, head, targets.to(device), rule, 16, is_fused)
    expected = -token_losses if is_per_token else token_losses.sum()
    count = 2 if is_trained else 1  # A frozen head has no gradient to compare.
    return relative_error(actual, inputs[:count], expected, reference_inputs[:count])


def optimizer_error(used: KernelsInUse, dtype: torch.dtype, device: torch.device, fused: Collection[str] = ()) -> float:
    """Run two optimizer steps, and return the relative error of the resulting weights.

    The first step imitates a gradient overflow, by dividing the gradients by inf, and the optimizer must skip it. The
    second step is then the first real update, whose result is known: every optimizer except SGD moves each weight by
    the learning rate.
    """
    assert used.optimizer
    settings = used.optimizer.model_copy(update={"eps": 1e-8})
    gradient = (1 + torch.rand(64, 64)) * torch.randn(64, 64).sign()
    weight = torch.zeros_like(gradient, device=device, dtype=trainable_dtype(used.precision))
    optimizer = make_optimizer([{"params": [weight], "weight_decay": 0.0}], settings, used.precision, fused)
    set_learning_rate(optimizer, 0.5)
    for divisor in (torch.inf, 4.0):
        weight.grad = gradient.to(weight, copy=True)
        step_if_finite(optimizer, torch.tensor(divisor, device=device))
    expected = -0.5 * (gradient / 4 if settings.name == "sgd" else gradient.sign())
    return float((weight.cpu() - expected).norm() / expected.norm())


def _quantized_error(used: KernelsInUse, dtype: torch.dtype, device: torch.device) -> float:
    """Return the worst relative error of a 4-bit linear layer, on weights that NF4 represents exactly.

    Two shapes are tested. The row length is a multiple of the quantization block size in one, and not in the other.
    """
    errors = []
    for shape in (torch.Size([30, 128]), torch.Size([80, 48])):
        levels = load_bitsandbytes().functional.get_4bit_type("nf4", device="cpu")[torch.randint(16, (60, 64))]
        # Each row of `levels` is one quantization block, and NF4 uses a block's largest absolute value as its scale.
        # Put a 1 in every block, and then multiply the block by a power of two. That power becomes the block's scale,
        # so quantizing recovers `levels` with no rounding error.
        levels[:, 0] = 1
        weight = (levels * 2.0 ** torch.randint(-3, 1, (60, 1))).view(shape)
        four_bit = FourBit(shape, dtype, nested=False)
        linear = QuantizedLinear(four_bit, None)
        linear.weight = nn.Parameter(four_bit.quantize(weight, device), requires_grad=False)
        plain = partial(nn.functional.linear, weight=weight.double())
        errors.append(function_error(linear, plain, dtype, device, (1, 9, shape[1])))
    return worst(errors)


def arbitrary_weight(weight_format: WeightFormat) -> Tensor:
    """Draw the bytes of a random quantized weight with no NaN or infinity, on the CPU."""
    if isinstance(weight_format, FourBit):
        return weight_format.quantize(torch.randn(weight_format.shape), torch.device("cpu"))
    values, scales = weight_format.part_bytes
    is_fp8 = isinstance(weight_format, Fp8)
    return weight_format.join(
        # For FP8, clear one exponent bit, so that no random byte encodes NaN.
        torch.randint(256, (values,), dtype=torch.uint8) & (0xBF if is_fp8 else 0xFF),
        torch.rand(scales // 4) if is_fp8 else torch.randint(120, 130, (scales,), dtype=torch.uint8),
    )


def _dequantizing_error(used: KernelsInUse, dtype: torch.dtype, device: torch.device) -> float:
    """Dequantize a random weight on the device, and compare with the same weight dequantized on the CPU."""
    assert used.storage
    weight_format = used.storage.make_format(torch.Size([2, 64, 200]), dtype)
    joined = arbitrary_weight(weight_format)
    expected = replace(weight_format, dtype=torch.float32).dequantize(joined)
    return worst_distance([weight_format.dequantize(joined.to(device))], [expected])


def norm_error(norm: Callable[..., Tensor], offset: float, dtype: torch.dtype, device: torch.device) -> float:
    fused, plain = (partial(function, eps=1e-5, offset=offset) for function in (norm, plain_norm))
    return function_error(fused, plain, dtype, device, (1, 9, 200), (200,))


def _norm_error(used: KernelsInUse, dtype: torch.dtype, device: torch.device) -> float:
    return worst([norm_error(torch_norm, offset, dtype, device) for offset in (0.0, 1.0)])


def _lora_error(used: KernelsInUse, dtype: torch.dtype, device: torch.device) -> float:
    weight, bias = (torch.randn(shape).to(dtype) for shape in ((24, 40), (24,)))
    frozen = FrozenLinear(weight.to(device), bias.to(device), torch.detach)

    def fused(inputs: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return lora_linear(inputs, None, frozen, a.float(), b.float(), 0.5)

    def plain(inputs: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return nn.functional.linear(inputs, weight.double() + 0.5 * b @ a, bias.double())

    return function_error(fused, plain, dtype, device, (1, 9, 40), (8, 40), (24, 8))


def _compiled_error(used: KernelsInUse, dtype: torch.dtype, device: torch.device) -> float:
    def block(hidden: Tensor, weight: Tensor) -> Tensor:
        return plain_gate("silu", plain_norm(hidden, weight, 1e-5, 0.0), hidden)

    return function_error(torch.compile(block, dynamic=True), block, dtype, device, (1, 9, 200), (200,))


def _offload_error(used: KernelsInUse, dtype: torch.dtype, device: torch.device) -> float:
    def offloaded(hidden: Tensor) -> Tensor:
        offload = HostOffload(device)
        for _ in range(3):
            with offload.offloading(hidden):
                hidden = checkpoint(torch.sin, hidden, use_reentrant=False)
        return hidden

    return function_error(offloaded, lambda hidden: hidden.sin().sin().sin(), dtype, device, (256, 1024))
