"""Planning the rounds in which a run generates replies."""

import pytest

from launcher import Refusal
from launcher.parallel.sampling_plan import streamed_layers
from launcher.reporting.plan import describe_plan
from tests.support.planning import answer, applying, assert_sound

pytestmark = pytest.mark.slow

GIB = 2**30
LLAMA_8B = ["model.name=meta-llama/Llama-3.1-8B", "train.metrics=exact_match", "train.steps=100"]
# Llama 3.1 8B has 32 layers, with keys and values for 8 heads of 128, in two bytes.
CACHE_BYTES_PER_TOKEN = 32 * 2 * 8 * 128 * 2


def test_an_8b_with_lora_replies_with_32k_tokens_at_every_step_on_two_40_gb_cards():
    overrides = [*LLAMA_8B, "train.max_new_tokens=32768", "data.max_length=34816", "train.eval_every=1"]
    plan = assert_sound(answer(None, [*overrides, "method=lora"], gpus="2xA100-40GB"))
    sampling = plan.sampling
    assert (sampling.resident_layers, sampling.rounds, sampling.longest_prompt) == (32, 101, 2176)
    assert sampling.cache_tokens >= 2 * 34816
    assert sampling.cache_bytes > sampling.cache_tokens * CACHE_BYTES_PER_TOKEN
    assert 15 * GIB + sampling.cache_bytes < sampling.needed_bytes <= plan.tightest.needed_bytes
    assert plan.total_seconds > 101 * sampling.seconds
    assert "Replies  100 a round, of up to 32,768 tokens" in describe_plan(plan)
    assert plan.as_json()["sampling"]["cache_tokens"] == sampling.cache_tokens


def test_a_model_that_fits_no_card_keeps_the_layers_that_there_is_room_for():
    overrides = [*LLAMA_8B, "method=lora", "strategy=fsdp", "data.max_length=512"]
    plans = [answer(None, overrides, gpus="4xA100-40GB", memory_limit=f"{size}GiB") for size in (12, 20, 39)]
    few, more, whole = (assert_sound(plan).sampling for plan in plans)
    assert few.resident_layers < more.resident_layers < whole.resident_layers == 32
    assert few.seconds > more.seconds > whole.seconds
    assert f"{32 - few.resident_layers} of 32 layers gathered for each token" in describe_plan(plans[0])


def test_a_layout_that_generates_quickly_wins_if_the_run_generates_often():
    overrides = [*LLAMA_8B, "method=lora", "data.max_length=2048", "train.eval_every=1"]
    often = answer(None, overrides, gpus="4xRTX4090")
    never = answer(None, [*overrides, "train.metrics=[]"], gpus="4xRTX4090")
    assert (often.strategy, never.strategy, never.sampling) == ("ddp", "pipeline", None)
    assert never.step_seconds < often.step_seconds


def test_a_reply_that_cannot_fit_is_refused_with_fixes_that_do():
    overrides = [*LLAMA_8B, "method=lora", "strategy=ddp", "data.max_length=512", "train.max_new_tokens=100000"]
    refusal = answer(None, overrides, gpus="1xRTX4090")
    assert isinstance(refusal, Refusal)
    assert "generating one reply for train.metrics, of up to 100,000 tokens" in refusal.message
    assert [fix.overrides for fix in refusal.fixes[1:3]] == [("train.max_new_tokens=16384",), ("train.metrics=[]",)]
    for fix in refusal.fixes[:3]:
        assert_sound(applying(fix, None, overrides, gpus="1xRTX4090"))


def test_the_streamed_layers_are_spread_over_the_model():
    assert [streamed_layers(6, resident) for resident in (0, 3, 4, 6)] == [[0, 1, 2, 3, 4, 5], [0, 2, 4], [0, 3], []]
