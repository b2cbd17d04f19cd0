"""`train.metrics` scores plain transformers' greedy replies on the weights of each step, and leaves the run alone."""

import itertools
from dataclasses import replace

import pytest
import torch

import launcher
from launcher.results.generation.decoding import EncodedPrompt
from launcher.training.sampling.dealing import deal_prompts
from tests.support import questions, reference, tiny
from tests.support.cases import cases, covering, in_whole_matrix, slow_cases
from tests.support.outcomes import Case
from tests.support.questions import assert_replies_are_of

STRATEGIES = ("ddp", "fsdp", "zero3", "pipeline", "ring", "ulysses")
_SPREAD = "strategy=fsdp strategy.expert_parallel=2"


def asking(overrides, architecture="llama", method="full", ranks=2, **options):
    return Case(ranks, overrides, architecture, method, has_tokenizer=True, metric="token_code", **options)


def with_images(overrides, family, method, **options):
    return asking(overrides, family, method, images=True, eval_sizes=(1,), **options)


def assert_follows_the_reference(outcome):
    model = outcome.start()
    optimizer = torch.optim.SGD(model.parameters(), outcome.case.learning_rate)
    assert "eval_token_code" not in outcome.metrics[0]
    before = assert_replies_are_of(model, outcome, 0)
    reference.train(model, outcome.steps()[:2], optimizer)
    assert_replies_are_of(model, outcome, 2)
    reference.train(model, outcome.steps()[2:], optimizer)
    assert assert_replies_are_of(model, outcome, 3) != before
    assert len(list((outcome.run / "replies").iterdir())) == 3
    if outcome.case.probe == "streamed":
        # An all-reduce of 2 numbers is the ranks' agreement on one more forward pass.
        agreements = [[call for call in calls if call[2] == ["2 torch.float64"]] for calls in outcome.probed]
        assert len(agreements[0]) > 2 * questions.NEW_TOKENS
        for calls in outcome.probed:
            assert [(name, sizes) for name, _, sizes in calls] == [
                (name, sizes) for name, _, sizes in outcome.probed[0]
            ]


@slow_cases(
    asking("strategy=fsdp", probe="streamed", core=True),
    asking("strategy=pipeline", method="lora", core=True),
    asking("strategy=zero3", method="qlora"),
    asking(_SPREAD, "qwen3_moe"),
    with_images("strategy=ring method.vision=all", "gemma3", "full"),
)
def test_the_replies_are_those_of_plain_transformers_on_each_steps_weights(outcome):
    assert_follows_the_reference(outcome)


@pytest.mark.whole_matrix
@slow_cases(
    *covering(
        [
            asking(f"strategy={strategy}", method=method, probe=probe)
            for strategy, method, probe in itertools.product(STRATEGIES, ("full", "lora", "qlora"), ("", "streamed"))
        ],
        pairwise=("strategy", "probe"),
    ),
    asking("strategy=fsdp strategy.offload=all method.dora=true", "gemma2", "lora", probe="streamed"),
    asking(f"{_SPREAD} method.experts=true", "qwen3_moe", "qlora", probe="streamed"),
    asking("strategy=zero3 strategy.offload=all", "qwen3_5"),
    with_images("strategy=pipeline", "qwen3_vl", "lora", probe="streamed"),
    asking(_SPREAD, "qwen3_moe", ranks=4, probe="streamed"),
    asking(f"{_SPREAD} strategy.shard=2", "qwen3_moe", ranks=4),
    asking("strategy=fsdp", "qwen", ranks=3, probe="streamed"),
    asking("strategy=fsdp strategy.offload=optimizer", "lfm2", probe="streamed"),
    asking("strategy=fsdp", "nemotron_h", probe="streamed"),
    asking("strategy=fsdp", "mamba", probe="streamed"),
    asking("strategy=zero3", "gpt2", ranks=3, probe="streamed"),
    asking("strategy=pipeline", "gpt2", "lora", ranks=3, probe="streamed"),
    asking("strategy=pipeline strategy.stages=2", "gemma2", ranks=4, probe="streamed"),
    # At the usual rate, these two only repeat the prompt's last token, before training and after it.
    asking("strategy=ddp", "zamba", probe="streamed", learning_rate=1.0),
    asking("strategy=fsdp", "bloom", probe="streamed", learning_rate=1.0),
    asking("strategy=fsdp", ranks=1),
    asking("strategy=zero3", method="lora", ranks=1),
    with_images("strategy=zero3 method.vision=all", "qwen3_5", "lora", probe="streamed"),
    with_images("strategy=ring method.vision=projector", "smolvlm", "qlora"),
    with_images("strategy=pipeline method.vision=all", "gemma4-small", "full", probe="streamed"),
)
def test_so_are_they_for_every_strategy_method_and_kind_of_model(outcome):
    assert_follows_the_reference(outcome)


@slow_cases(asking("strategy=ring objective=dpo", method="lora", pairs=((3, 4, 5), (6, 2, 3), (2, 7, 2), (4, 4, 6))))
def test_a_run_on_pairs_replies_to_their_prompts(outcome):
    assert outcome.metrics
    assert assert_replies_are_of(outcome.start(), outcome, 0) != assert_replies_are_of(outcome.result(), outcome, 3)


@slow_cases(
    asking("strategy=ddp train.precision=bf16", method="lora", probe="copied_bytes"),
    *in_whole_matrix(
        asking("strategy=ddp train.precision=bf16", probe="copied_bytes"),
        asking("strategy=zero3 train.precision=bf16", probe="copied_bytes"),
    ),
)
def test_in_bf16_the_replies_are_those_of_generate_on_the_checkpoint(outcome):
    assert outcome.metrics
    found = tiny.read_jsonl(outcome.run / "replies" / "step-3.jsonl")
    options = {"step": 3, "max_new_tokens": questions.NEW_TOKENS, "cpu_ranks": 1}
    generated = launcher.generate(outcome.run, list(questions.PROMPTS), **options)
    assert [line["scores"]["token_code"] for line in found] == [
        questions.token_code(one["tokens"]) for one in generated
    ]
    # A LoRA model under ddp is shared whole. A model that trains in full is copied in 16 bits.
    copied = 0 if outcome.adapter else 2 * outcome.json("plan.json")["parameters"]
    assert outcome.probed == [{"copied": copied, "left": 0}] * 2


_WITH_DROPOUT = [
    asking(f"strategy={strategy} model.dropout=0.2 optimizer.name=adamw optimizer.lr=0.01", "gpt2", probe=probe)
    for strategy, probe in [("ddp", ""), ("zero3", "streamed"), ("fsdp", ""), ("pipeline", "")]
]


@slow_cases(_WITH_DROPOUT[0], *in_whole_matrix(*_WITH_DROPOUT[1:]))
def test_the_metrics_change_no_bit_of_the_run(outcome, launches):
    without = launches.outcome(replace(outcome.case, overrides=f"{outcome.case.overrides} train.metrics=[]", probe=""))
    for key in ("loss", "grad_norm", "eval_loss"):
        assert [line.get(key) for line in outcome.metrics] == [line.get(key) for line in without.metrics]
    assert "eval_contains" in outcome.metrics[-1] and "eval_contains" not in without.metrics[-1]
    weights = [(one.run / "model" / "model.safetensors").read_bytes() for one in (outcome, without)]
    assert weights[0] == weights[1]
    assert outcome.json("run.json")["settings"].keys() == without.json("run.json")["settings"].keys()
    assert not (without.run / "replies").exists()


@cases(replace(asking("strategy=ddp"), metric="broken"))
def test_an_error_in_a_users_function_ends_every_rank_with_its_message(outcome):
    for error in outcome.errors:
        assert "the metric broken raised an error" in error and "ZeroDivisionError" in error
    assert outcome.json("run.json")["failed"]


@slow_cases(
    replace(asking("strategy=ddp", probe="with_slow_steps"), metric="broken_after_training"),
    replace(asking("strategy=ddp"), metric="broken_after_training"),
)
def test_much_work_is_saved_before_a_metric_can_fail(outcome):
    assert all("ZeroDivisionError" in error for error in outcome.errors)
    saved = [int(path.name.removeprefix("step-")) for path in outcome.run.glob("checkpoints/step-*")]
    assert saved == ([1] if outcome.case.probe else [])


@slow_cases(asking("strategy=fsdp", probe="failing_on_the_last_rank"))
def test_an_error_on_one_rank_stops_the_others_at_their_next_pass(outcome):
    assert outcome.errors == ["Failed: no token could be chosen."] * 2
    assert [len(calls) for calls in outcome.probed] == [3, 3]


def test_prompts_are_dealt_evenly_and_their_copies_stay_together():
    lengths = [90, 10, 80, 20, 70, 30, 60, 40]
    prompts = [EncodedPrompt([7] * length, sample=sample) for sample in range(3) for length in lengths]
    hands = deal_prompts(prompts, 2)
    assert sorted(itertools.chain(*hands)) == list(range(24))
    dealt = [sorted(len(prompts[index].ids) for index in hand) for hand in hands]
    assert dealt == [sorted(3 * [90, 60, 40, 10]), sorted(3 * [80, 70, 30, 20])]
    assert deal_prompts(prompts[:1], 3) == [[0], [], []]
