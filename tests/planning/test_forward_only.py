"""Plans for an evaluation, which leave no room for a backward pass."""

from dataclasses import replace

import pytest

from launcher import Refusal, load_recipe
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.model.source import ModelSource
from launcher.model.spec import ModelSpec
from launcher.planning.decision import Decision
from launcher.planning.planner import Planner
from tests.support import tiny

STRATEGIES = ["ddp", "fsdp", "pipeline", "zero3"]


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """Plans for a config of a billion parameters, whose full fine-tune needs 16 GB before any activations."""
    folder = tmp_path_factory.mktemp("config")
    shape = {"hidden_size": 3072, "intermediate_size": 16384, "num_attention_heads": 24, "num_key_value_heads": 4}
    tiny.tiny_config("qwen", **shape, head_dim=128, num_hidden_layers=6).save_pretrained(folder)
    job = [f"model.name={folder}", "method=full"]
    planner = Planner(ModelSpec.of(load_recipe(None, job), ModelSource.open(str(folder), None, False)))

    def plan(*overrides, is_forward_only, **options):
        flags = HardwareFlags(gpus="2x8GiB")
        recipe = load_recipe(None, [*job, *overrides])
        hardware = find_hardware(flags, to_run=False)
        return Decision(replace(planner, is_forward_only=is_forward_only), recipe, hardware, flags).plan(**options)

    return plan


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_model_too_large_to_train_can_be_evaluated(plan, strategy):
    training = plan(f"strategy={strategy}", is_forward_only=False, force=True, finds_longest_context=False)
    assert training.tightest.needed_bytes > training.tightest.capacity_bytes
    assert (training.is_forward_only, training.max_context) == (False, None)

    evaluation = plan(f"strategy={strategy}", is_forward_only=True)
    assert (evaluation.is_forward_only, evaluation.recompute, evaluation.max_context) == (True, 0, None)
    assert not [note for note in evaluation.notes if "rough guess" in note]
    for device in evaluation.devices:
        assert (device.gradients_bytes, device.optimizer_bytes) == (0, 0)
        assert device.weights_bytes < device.peak_bytes


def test_weights_that_are_only_evaluated_are_held_in_16_bits(plan):
    (default, _), (asked, _) = (
        plan("strategy=fsdp", "strategy.offload=none", f"train.precision={precision}", is_forward_only=True).devices
        for precision in ("auto", "bf16")
    )
    assert default.weights_bytes == pytest.approx(asked.weights_bytes / 2, rel=0.01)


def test_neither_the_optimizer_nor_checkpointing_changes_an_evaluation(plan):
    job = ["strategy=fsdp", "strategy.keep_gathered=none", "train.micro_batch_size=1"]
    plain = plan(*job, "optimizer.name=sgd", is_forward_only=True)
    other = plan(*job, "optimizer.name=adamw", "train.recompute=full", "train.pair_layers=true", is_forward_only=True)
    assert (plain.devices, plain.step_seconds) == (other.devices, other.step_seconds)


def test_an_evaluation_that_does_not_fit_is_refused(plan):
    with pytest.raises(Refusal) as raised:
        plan("strategy=ddp", "data.max_length=256k", is_forward_only=True)
    assert raised.value.code == "replicates"
