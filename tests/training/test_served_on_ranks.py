"""GRPO on real ranks, with a stand-in for vLLM sampling the replies."""

import pytest

from tests.objectives.test_rewards import sampled
from tests.support import rollouts, tiny
from tests.support.cases import slow_cases


def served(overrides, architecture="llama", probe="on_a_server"):
    return sampled(2, f"{overrides} objective.temperature=0.8", architecture, "lora", batch_size=3, probe=probe)


def assert_trained_on_the_servers_replies(outcome):
    assert outcome.probed[0][-1] == {"error": None, "left": []}
    rollouts.assert_equals_one_process(outcome)
    # Step 2 would have a gap if the server had kept the adapter of step 1.
    assert [line["sampler_gap"] < 1e-5 for line in outcome.metrics] == [True, True]
    assert not (outcome.run / ".served").exists()


@pytest.mark.whole_matrix
@slow_cases(
    served("strategy=ddp method.rslora=true", "qwen"),
    served("strategy=pipeline", "mistral"),
    served("strategy=zero3"),
    served("strategy=ring", "granite4"),
    served("strategy=ulysses"),
    served("strategy=fsdp strategy.expert_parallel=2 method.experts=true", "qwen-moe"),
)
def test_every_engine_hands_its_adapter_to_the_server(outcome):
    assert_trained_on_the_servers_replies(outcome)


@slow_cases(served("strategy=fsdp", probe="on_two_wrong_servers_first"))
def test_a_wrong_server_stops_every_rank_and_the_same_command_goes_on_with_a_right_one(outcome):
    for ignoring, with_another_base, _ in outcome.probed:
        assert "loads this job's adapter but ignores it" in ignoring["error"]
        assert "at step 1, the server is not running this job's weights" in with_another_base["error"]
    assert_trained_on_the_servers_replies(outcome)
    (set_aside,) = outcome.run.glob("rollouts/*.rejected")
    assert tiny.read_jsonl(set_aside) != rollouts.read_replies(outcome.run, 1)
