"""shardfit's Triton kernels against plain arithmetic, on the shapes that a tiny model does not have.

Triton interprets its kernels only if it is told so before it is imported, so the first test runs the others anew.
"""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from launcher.kernels import CROSS_ENTROPY, GATE, GROUPED_MATMUL, OFFSET_NORM, ROTARY
from launcher.kernels.comparing import function_error
from launcher.kernels.grouped import Grouping, TritonMatmul
from launcher.kernels.norms import plain_norm, triton_offset_norm
from launcher.kernels.rotary import fused_rotary
from launcher.model.forward.logits import LogitRule
from launcher.model.weights.formats.by_expert import ByExpert
from launcher.model.weights.formats.four_bit import FourBit
from launcher.model.weights.formats.fp8 import Fp8
from launcher.model.weights.formats.mxfp4 import Mxfp4
from launcher.objectives.head import Head
from launcher.training.checks.fused_choice import fused_error
from launcher.training.checks.kernel_checks import KernelsInUse, arbitrary_weight

CPU, IS_INTERPRETED = torch.device("cpu"), os.environ.get("TRITON_INTERPRET") == "1"

if not IS_INTERPRETED:

    @pytest.mark.slow
    def test_under_tritons_interpreter():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::TestInterpreted"]
        done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:]
else:
    import tests.support.triton_interpreter  # noqa: F401


class TestInterpreted:
    __test__ = IS_INTERPRETED

    @pytest.fixture(autouse=True)
    def seeded(self):
        torch.manual_seed(0)

    @pytest.mark.parametrize("operation", [OFFSET_NORM, GATE, ROTARY, CROSS_ENTROPY, GROUPED_MATMUL])
    @pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-6), ("fp16", 2e-3)])
    def test_the_start_up_check_finds_only_rounding(self, operation, precision, limit):
        assert fused_error(operation, "triton", KernelsInUse(precision, LogitRule(0.5, 3.0)), CPU) < limit

    @pytest.mark.parametrize("shape", [(2, 700, 24), (3, 5000)])
    def test_the_norm_of_many_narrow_rows_and_of_wide_ones(self, shape, monkeypatch):
        monkeypatch.setattr("launcher.kernels.norms._PARTIAL_SUMS", 2)
        fused, plain = (partial(norm, eps=1e-6, offset=1.0) for norm in (triton_offset_norm, plain_norm))
        assert function_error(fused, plain, torch.float32, CPU, shape, shape[-1:]) < 1e-6

    @pytest.mark.parametrize("family", ["llama", "qwen3_5", "gpt_oss"])
    def test_the_rotary_embedding_equals_transformers_own(self, family):
        stock = __import__(f"transformers.models.{family}.modeling_{family}", fromlist=["_"]).apply_rotary_pos_emb
        table_width, width = {"llama": (12, 12), "qwen3_5": (4, 4), "gpt_oss": (6, 12)}[family]
        cos, sin = torch.randn(2, 1, 5, table_width)

        def fused(packed):  # Every other head of a wider projection, as where queries and gates come together.
            return fused_rotary(packed[..., :12].transpose(1, 2), cos, sin, width)

        def plain(packed):
            heads = packed[..., :12].transpose(1, 2)
            return stock(heads, heads, cos.double(), sin.double())[0]

        assert function_error(fused, plain, torch.float32, CPU, (2, 5, 11, 24)) < 1e-6

    def test_the_loss_over_several_blocks_of_an_odd_vocabulary_with_large_logits(self):
        hidden, weight = (8 * torch.randn(3, 8)).half(), torch.randn(17001, 8).half()
        targets, factors = torch.tensor([0, 9000, 17000]), torch.tensor([0.5, -2.0, 0.0])
        losses, gradient = Head(weight, None, LogitRule(), is_fused=True).losses_and_gradient(hidden, targets, factors)
        logits = (hidden @ weight.T).double().requires_grad_()
        expected = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        torch.testing.assert_close(losses, expected.float())
        torch.testing.assert_close(gradient, torch.autograd.grad(expected, logits, factors.double())[0].half())

    def test_a_run_of_experts_writes_its_own_rows_and_no_others(self):
        counts = torch.tensor([0, 3, 16, 0, 0, 33, 1])
        experts = torch.arange(7).repeat_interleave(counts)
        rows, matrices, out = torch.randn(53, 70), torch.randn(7, 70, 150), torch.full((53, 150), 7.0)
        TritonMatmul().multiply_into(out, rows, matrices[2:6], Grouping(experts, counts.cumsum(0).int()), 2)
        expected = torch.einsum("ri,rio->ro", rows, matrices[experts])
        torch.testing.assert_close(out, expected.where(((experts >= 2) & (experts < 6))[:, None], 7), atol=2e-5, rtol=0)

    @pytest.mark.parametrize(
        "make",
        [
            FourBit,
            partial(FourBit, kind="fp4", nested=False),
            Mxfp4,
            Fp8,
            partial(Fp8, block=(32, 20)),
            partial(Fp8, block=None),
        ],
    )
    def test_dequantizing_in_one_pass_gives_the_same_bits(self, make):
        whole = make(torch.Size([5, 96, 300]), torch.float32)
        joined, by_expert = arbitrary_weight(whole), ByExpert(whole, 5)
        expected, some = whole.dequantize(joined), by_expert.regrouped(joined).view(5, -1)[1:4]
        assert torch.equal(by_expert.matrices(some, in_one_pass=True), expected[1:4])
        assert torch.equal(whole.dequantize(joined, in_one_pass=True), expected)
