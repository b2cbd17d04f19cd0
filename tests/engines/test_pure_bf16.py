"""Weights, gradients and optimizer state all in bf16, with the rounding of each update made up for."""

import pytest
import torch

from launcher import BadInput, Refusal, load_recipe
from launcher.engines.optim.optimizers import make_optimizer, set_learning_rate
from tests.support.cases import slow_cases
from tests.support.outcomes import Case
from tests.support.planning import answer

PURE = "train.precision=bf16-pure"
LLAMA = ["model.name=meta-llama/Llama-3.1-8B", "method=full"]


@slow_cases(
    *(Case(2, f"strategy={name} {PURE}", probe="loaded_state") for name in ("ddp", "pipeline", "zero3", "ring")),
    Case(2, f"strategy=fsdp {PURE} strategy.offload=optimizer", "stored-nf4", "qlora", probe="loaded_state"),
)
def test_it_follows_fp32(outcome):
    outcome.assert_follows_fp32()
    assert [state["trainable"] for state in outcome.probed] == [["torch.bfloat16"]] * 2


def moved(name, precision, weight_decay, pull):
    """By 200 updates, each far below the weights' rounding."""
    settings = load_recipe(None, ["model.name=any", PURE, f"optimizer.name={name}"]).resolved_optimizer
    chance = torch.Generator().manual_seed(0)
    start = (1 + torch.rand(4096, generator=chance)).bfloat16()
    weights = start.to(torch.float32 if precision == "fp32" else torch.bfloat16, copy=True)
    optimizer = make_optimizer([{"params": [weights], "weight_decay": weight_decay}], settings, precision)
    set_learning_rate(optimizer, 5e-4)
    for _ in range(200):
        weights.grad = (pull * (1 + torch.rand(4096, generator=chance))).bfloat16().to(weights.dtype)
        optimizer.step()
    return float((weights.float() - start.float()).mean())


@pytest.mark.parametrize("name", ["adamw", "lion", "sgd"])
@pytest.mark.parametrize(("weight_decay", "pull"), [(0, 1), (1, 0)], ids=["gradient", "decay"])
def test_updates_below_the_rounding_add_up(name, weight_decay, pull):
    exact = moved(name, "fp32", weight_decay, pull)
    assert exact < -0.09
    assert moved(name, "bf16-pure", weight_decay, pull) == pytest.approx(exact, rel=0.02)


def test_without_compensation_they_would_be_lost():
    assert moved("adamw", "bf16", 0, 1) > -0.001


def test_the_plan_counts_ten_bytes_a_parameter_and_not_sixteen():
    for precision, expected in (("bf16", 16), ("bf16-pure", 10)):
        plan = answer(None, [*LLAMA, "strategy=fsdp", f"train.precision={precision}"], gpus="4xH100")
        held = sum(device.weights_bytes + device.gradients_bytes + device.optimizer_bytes for device in plan.devices)
        assert held / plan.parameters == pytest.approx(expected, rel=1e-3)


def test_a_beta_that_cannot_decay_is_warned_of():
    def warnings(*more):
        return [note for note in answer(None, [*LLAMA, PURE, *more], gpus="4xH100").notes if "never decays" in note]

    assert not warnings()
    assert warnings("optimizer.betas=[0.9,0.999]")


def test_where_it_cannot_run_it_is_refused():
    with pytest.raises(BadInput, match="adamw8bit cannot make up"):
        load_recipe(None, [*LLAMA, PURE, "optimizer.name=adamw8bit"])
    for overrides, gpus, reason in [
        ([], "8xV100-32GB", "no bf16"),
        (["strategy=zero3", "method=lora"], "4xH100", "full"),
    ]:
        refusal = answer(None, [*LLAMA, PURE, *overrides], gpus=gpus)
        assert isinstance(refusal, Refusal)
        assert (refusal.code, reason in refusal.message, bool(refusal.fixes)) == ("unsupported", True, True)
