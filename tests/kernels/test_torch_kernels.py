"""The fused operations that are made of PyTorch's own operators."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from launcher.kernels import GROUPED_MATMUL, norms
from launcher.kernels.comparing import error_limit, function_error
from launcher.kernels.grouped import LoopedMatmul
from launcher.kernels.lora import FrozenLinear, lora_linear
from launcher.model.experts.fanout import Fanout
from launcher.model.forward.logits import LogitRule
from launcher.objectives.cross_entropy import summed_loss
from launcher.training.checks.fused_choice import fused_error
from launcher.training.checks.kernel_checks import KernelsInUse

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("has_dropout", [False, True])
def test_a_lora_linear_equals_its_formula(has_dropout):
    weight, bias, kept = torch.randn(6, 10), torch.randn(6), torch.rand(2, 3, 10) > 0.3

    def fused(inputs, a, b):
        return lora_linear(
            inputs, inputs * kept if has_dropout else None, FrozenLinear(weight, bias, torch.detach), a, b, 1.5
        )

    def plain(inputs, a, b):
        update = (inputs * kept if has_dropout else inputs) @ a.T @ b.T
        return functional.linear(inputs, weight.double(), bias.double()) + 1.5 * update

    assert function_error(fused, plain, torch.float32, CPU, (2, 3, 10), (4, 10), (6, 4)) < 1e-6


def test_checkpointing_does_not_make_a_last_frozen_matmul_again():
    frozen, uses = FrozenLinear(torch.randn(6, 10), None, torch.detach), []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            uses.extend([func] if "mm" in str(func) and args[-1].numel() == 60 else [])
            return func(*args, **kwargs or {})

    inputs, a, b = (torch.randn(shape, requires_grad=True) for shape in ((3, 10), (4, 10), (6, 4)))
    with Counting():
        checkpoint(lora_linear, inputs, None, frozen, a, b, 1.0, use_reentrant=False).sum().backward()
    assert len(uses) == 2  # Forward, and for the input's gradient.


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_a_norm_past_32_bit_offsets_goes_in_parts(monkeypatch, offset):
    sizes, stock = [], functional.rms_norm
    monkeypatch.setattr(norms, "_MOST_ELEMENTS", 100)
    monkeypatch.setattr(
        functional, "rms_norm", lambda hidden, *args: sizes.append(hidden.numel()) or stock(hidden, *args)
    )
    fused, plain = (partial(norm, eps=1e-5, offset=offset) for norm in (norms.torch_norm, norms.plain_norm))
    assert function_error(fused, plain, torch.float32, CPU, (1, 7, 30), (30,)) < 1e-6
    assert sizes == [90, 90, 30]


@pytest.mark.parametrize("name", ["torch", "grouped_mm"])
def test_grouped_matmuls_pass_their_check(name):
    assert fused_error(GROUPED_MATMUL, name, KernelsInUse("fp32", LogitRule()), CPU) < 1e-6


def test_the_check_sees_a_gradient_that_is_not_written_for_an_expert_without_rows(monkeypatch):
    stock = LoopedMatmul.outer
    monkeypatch.setattr(LoopedMatmul, "outer", lambda *args: stock(*args).index_fill_(0, torch.tensor([1]), torch.nan))
    assert not fused_error(GROUPED_MATMUL, "torch", KernelsInUse("fp32", LogitRule()), CPU) < error_limit(torch.float32)


@pytest.mark.parametrize("tokens", [[3, 0, 3, 1, 3], []])
def test_rows_are_summed_into_their_tokens_and_copied_from_them(tokens):
    tokens = torch.tensor(tokens, dtype=torch.int64)
    fanout, owns = Fanout.of(tokens, 5), (torch.arange(5)[:, None] == tokens).double()
    by_token, by_row = (torch.randn(rows, 4, dtype=torch.float64, requires_grad=True) for rows in owns.shape)
    torch.testing.assert_close([fanout.copy(by_token), fanout.sum(by_row)], [owns.T @ by_token, owns @ by_row])
    torch.testing.assert_close(torch.autograd.grad(fanout.copy(by_token), by_token, by_row)[0], owns @ by_row)
    torch.testing.assert_close(torch.autograd.grad(fanout.sum(by_row), by_row, by_token)[0], owns.T @ by_token)


def test_an_odd_vocabulary_in_16_bits_gives_the_same_loss_and_gradients():
    targets = torch.tensor([0, 63, 64, 130, 128])

    def chunked(hidden, weight, bias):
        head = torch.nn.Linear(1, 1)
        del head.weight, head.bias
        head.weight, head.bias = weight, bias
        return summed_loss(hidden, head, targets, LogitRule(), rows=2)

    def plain(hidden, weight, bias):
        return functional.cross_entropy(functional.linear(hidden, weight, bias), targets, reduction="sum")

    assert function_error(chunked, plain, torch.float16, CPU, (5, 4), (131, 4), (131,)) < 2e-3
