"""Plans of GRPO, which have a round of sampling before every step."""

import pytest

import launcher
from launcher.errors import Refusal

pytestmark = pytest.mark.slow

LLAMA = ["model.name=meta-llama/Llama-3.1-8B", "objective=grpo", "method=lora", "train.steps=10"]


def test_an_8b_with_lora_plans_replies_of_32k_tokens_on_two_a100s():
    plan = launcher.plan(None, [*LLAMA, "objective.max_new_tokens=32k"], gpus="2xA100-40GB")
    sampling = plan.sampling
    assert (plan.longest_row, sampling.replies, sampling.rounds) == (2048 + 32768, 16 * 8, 10)
    assert plan.micro_batch_tokens * plan.layout.context >= plan.longest_row
    # Llama 3.1 8B caches 128 KiB a token, and its weights take 15 GiB.
    assert sampling.cache_bytes >= plan.longest_row * 2**17
    assert sampling.cache_bytes + 14 * 2**30 < sampling.needed_bytes <= plan.devices[0].capacity_bytes
    assert plan.total_seconds > 10 * (plan.step_seconds + sampling.seconds)


def test_a_server_takes_sampling_out_of_the_plan():
    assert launcher.plan(None, [*LLAMA, "objective.server=http://localhost:8000"], gpus="1xA100-40GB").sampling is None


@pytest.mark.whole_matrix
def test_replies_that_are_too_long_are_refused_with_a_length_that_fits():
    with pytest.raises(Refusal) as refused:
        launcher.plan(None, [*LLAMA, "objective.max_new_tokens=256k"], gpus="1xA100-40GB")
    assert any(word.startswith("objective.max_new_tokens=") for fix in refused.value.fixes for word in fix.overrides)
