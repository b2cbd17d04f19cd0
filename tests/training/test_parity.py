"""Every layout gives the losses and weights of plain transformers in one process."""

import itertools

import bitsandbytes
import pytest
import torch
from transformers import AutoConfig

from tests.support import reference, tiny
from tests.support.cases import in_whole_matrix, sampled_cases, slow_cases
from tests.support.outcomes import Case, assert_moved_alike

STRATEGIES = ("ddp", "fsdp", "ring")
TWO_BY_TWO = ("strategy=ddp strategy.context_parallel=2", "strategy=ring strategy.context_parallel=2")


def matrix():
    """Each layout has both methods and all four architectures, and each architecture every strategy and method."""
    layouts = [(ranks, f"strategy={strategy}") for ranks in (2, 3) for strategy in STRATEGIES]
    layouts += [(4, overrides) for overrides in TWO_BY_TWO]
    for (row, (ranks, overrides)), (column, architecture) in itertools.product(
        enumerate(layouts), enumerate(("llama", "qwen", "gpt2", "bigcode"))
    ):
        method = ("full", "lora")[(row + column) % 2]
        yield Case(ranks, overrides, architecture, method, packing=(row // 2 + column // 2) % 2 == 0)


@sampled_cases(*matrix(), *(Case(1, f"strategy={strategy}", packing=True) for strategy in STRATEGIES))
def test_every_layout_equals_one_process(outcome):
    outcome.assert_holds_its_share(outcome.assert_equals_one_process())


@slow_cases(*(Case(2, "strategy=ring", architecture, packing=True) for architecture in ("gemma2", "cohere", "phi")))
def test_logits_are_capped_scaled_and_biased_as_the_model_does(outcome):
    outcome.assert_equals_one_process()


FEW_AND_MANY_TARGETS = ((62, range(60, 62)), (61, range(1, 61)), (10, range(4, 10)))


@sampled_cases(
    Case(1, "strategy=ddp train.micro_batch_size=2", sizes=FEW_AND_MANY_TARGETS, batch_size=2, max_length=64),
    Case(1, "strategy=ddp train.micro_batch_size=1", sizes=FEW_AND_MANY_TARGETS, batch_size=2, max_length=64),
    Case(2, "strategy=ddp train.micro_batch_size=1", sizes=FEW_AND_MANY_TARGETS, batch_size=2, max_length=64),
    Case(2, "strategy=ddp train.micro_batch_size=1", batch_size=7),
    Case(2, "strategy=fsdp train.micro_batch_size=1", batch_size=7),
)
def test_targets_weigh_the_same_however_rows_are_grouped(outcome):
    outcome.assert_equals_one_process()


# Two ranks hold positions 0-7 and 24-31, and 8-23. Each row's one target is the first token after a cut.
ON_THE_EDGES = ((32, (8,)), (32, (24,)), (33, (9,)))


@slow_cases(*(Case(ranks, "strategy=ring", sizes=ON_THE_EDGES, batch_size=1, core=ranks == 2) for ranks in (2, 4)))
def test_a_label_on_a_shard_edge_counts_once_though_the_other_ranks_have_none(outcome):
    outcome.assert_equals_one_process()
    assert [line["targets"] for line in outcome.metrics] == [1, 1, 1]


@sampled_cases(*(Case(2, f"strategy={s} train.recompute={r}", method="lora") for s in STRATEGIES for r in ("full", 1)))
def test_recomputation_over_a_frozen_model_moves_every_adapter(outcome):
    outcome.assert_equals_one_process()
    before, after = reference.trainable(outcome.start()), reference.trainable(outcome.result())
    assert all(not torch.equal(before[name], after[name]) for name in before)


@sampled_cases(*(Case(2, f"strategy={s}", architecture) for s in STRATEGIES for architecture in ("bigcode", "gemma2")))
def test_tied_embeddings_stay_tied(outcome):
    trained, saved = outcome.assert_equals_one_process(), outcome.result()
    ids = torch.arange(3, 20)[None]
    torch.testing.assert_close(saved(ids).logits, trained(ids).logits, atol=1e-4, rtol=0)
    assert AutoConfig.from_pretrained(outcome.run / "model").tie_word_embeddings
    assert saved.get_input_embeddings().weight is saved.get_output_embeddings().weight


@sampled_cases(
    *(
        Case(3, overrides, packing=packing, sizes=sizes, eval_sizes=sizes[::-1], batch_size=3, probe="collectives")
        for overrides, packing, sizes in [
            ("strategy=ring", False, ((30, range(30)),)),
            ("strategy=ring", False, (40, 5, 30, 2)),  # The second step has fewer tokens than ranks.
            ("strategy=ring", True, (40, 3, 5, 30, 2)),
            ("strategy=ddp", False, (40, 3, 5, 30, 2)),
            ("strategy=fsdp", True, (40, 30, 25, 30, 2, 44, 9)),
            ("strategy=fsdp train.recompute=full", False, (40, 3, 5, 30, 2, 44, 9)),
        ]
    ),
    Case(4, TWO_BY_TWO[1], method="lora", sizes=(40, 3, 5), eval_sizes=(9,), batch_size=2, probe="collectives"),
)
def test_ranks_with_unequal_data_issue_the_same_collectives(outcome):
    model = outcome.assert_equals_one_process()
    held_out = tiny.documents(*outcome.case.eval_sizes, seed=1)
    assert outcome.metrics[-1]["eval_loss"] == pytest.approx(reference.mean_loss(model, held_out).item(), abs=1e-5)

    for (one, calls), (other, others_calls) in itertools.combinations(enumerate(outcome.probed), 2):

        def shared(calls, pair=frozenset((one, other))):
            return [call for call in calls if call[1] is None or pair <= set(call[1])]

        assert len(shared(calls)) > 10
        assert shared(calls) == shared(others_calls)
        assert [call[0] for call in calls] == [call[0] for call in others_calls]


@slow_cases(Case(2, "strategy=fsdp train.clip=0.5", core=True), Case(2, "strategy=ddp train.clip=0.5"))
def test_clipping_uses_the_whole_models_norm(outcome):
    outcome.assert_equals_one_process(clip=0.5)
    assert all(line["grad_norm"] > 0.5 for line in outcome.metrics)


def decayed(model):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    return [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]


@slow_cases(
    Case(3, "strategy=fsdp optimizer.name=adamw optimizer.lr=0.003 optimizer.eps=1e-3 optimizer.weight_decay=0.1")
)
def test_adamw_on_shards(outcome):
    outcome.assert_equals_one_process(lambda model: torch.optim.AdamW(decayed(model), 0.003, eps=1e-3))


@slow_cases(Case(2, "strategy=fsdp optimizer.name=lion optimizer.lr=0.001 optimizer.weight_decay=0.1", method="lora"))
def test_lion_on_shards(outcome):
    outcome.assert_equals_one_process(lambda model: bitsandbytes.optim.Lion(decayed(model), 0.001))


@slow_cases(Case(2, "strategy=fsdp optimizer.name=adamw8bit optimizer.lr=0.003", "wide"))
def test_8_bit_adamw_on_shards_follows_one_process(outcome):
    """Its state is rounded, so only the direction can agree."""
    model, before = outcome.start(), reference.trainable(outcome.start())
    reference.train(model, outcome.steps(), torch.optim.AdamW(model.parameters(), 0.003, weight_decay=0))
    assert len(outcome.metrics) == 3
    assert_moved_alike(before, reference.trainable(outcome.result()), reference.trainable(model), within=0.05)


@sampled_cases(
    *(
        Case(
            2,
            f"strategy={strategy} train.precision={precision}",
            method="lora",
            packing=True,
            probe="loaded_state",
            core=(strategy, precision) == ("fsdp", "bf16"),
        )
        for strategy in STRATEGIES
        for precision in ("bf16", "fp16")
    )
)
def test_16_bit_training_keeps_fp32_trainable_weights_and_follows_fp32(outcome):
    outcome.assert_follows_fp32()
    for state in outcome.probed:
        assert (state["trainable"], state["frozen"]) == (["torch.float32"], [str(outcome.case.dtype)])


@slow_cases(*(Case(2, f"strategy={strategy} train.precision=bf16", "qwen") for strategy in ("ddp", "ring")))
def test_full_training_in_bf16_follows_fp32(outcome):
    outcome.assert_follows_fp32()
    assert AutoConfig.from_pretrained(outcome.run / "model").dtype == torch.bfloat16


@slow_cases(
    *(Case(2, f"strategy={s} train.precision=fp16", method="lora", probe="overflow_on_one_rank") for s in STRATEGIES)
)
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all(outcome):
    assert [line.get("skipped", False) for line in outcome.metrics] == [False, True, False]
    model, before = outcome.start(), reference.trainable(outcome.start())
    reference.train(model, outcome.steps()[::2], torch.optim.SGD(model.parameters(), 0.2))
    assert_moved_alike(before, reference.trainable(outcome.result()), reference.trainable(model), within=2**-6)


@slow_cases(
    *(Case(2, "strategy=fsdp", batch_size=2, probe=probe) for probe in ("nan_on_one_rank", "overflow_on_one_rank"))
)
def test_a_value_that_is_not_finite_stops_the_run_and_names_the_rows(outcome):
    # Step 2 has lines 3 and 4, and the last rank gets the shorter, line 4.
    is_loss = "nan" in outcome.case.probe
    for error in outcome.errors:
        assert f"the {'loss' if is_loss else 'gradient'} of step 2 is not finite" in error
        assert "data.jsonl:4" in error
        assert ("data.jsonl:3" in error) != is_loss
    assert len(tiny.read_jsonl(outcome.run / "metrics.jsonl")) == 1
    assert not (outcome.run / "model").exists()


@slow_cases(
    *(
        Case(3, "strategy=fsdp", name, steps=1, probe="loaded_state")
        for name in ("gpt2", "gemma2", *in_whole_matrix("llama", "qwen"))
    )
)
def test_a_sharded_load_has_a_unit_per_layer_and_an_ordinary_loads_buffers(outcome):
    outcome.assert_equals_one_process()
    for state in outcome.probed:
        assert [name[-2:] for name in state["units"] if name[-1].isdigit()] == [".0", ".1", ".2"]
        torch.testing.assert_close(state["buffers"], dict(outcome.start().named_buffers()), atol=0, rtol=0)


NEW_ADAPTER = Case(1, "strategy=ddp model.adapter=null optimizer.lr=0", method="lora", steps=1)


@slow_cases(
    NEW_ADAPTER,
    *(Case(3, f"strategy={s} model.adapter=null", method="lora") for s in ("ddp", "fsdp", *in_whole_matrix("ring"))),
)
def test_a_new_adapter_starts_the_same_on_every_layout(outcome, launches):
    outcome.adapter = launches.outcome(NEW_ADAPTER).run / "model"
    if outcome.case != NEW_ADAPTER:
        outcome.assert_equals_one_process()
    start = reference.trainable(outcome.start())
    assert len(start) == 3 * 7 * 2
    assert all(bool(value.any()) == ("lora_A" in name) for name, value in start.items())


@slow_cases(
    *(
        Case(ranks, "strategy=fsdp", "heavy", "lora", steps=1, probe="loading_peak")
        for ranks in (2, *in_whole_matrix(1, 4))
    )
)
def test_the_ranks_together_load_about_one_copy(outcome):
    assert len(outcome.metrics) == 1
    copy = (outcome.model / "model.safetensors").stat().st_size
    assert 0.9 * copy < sum(peak for (peak,) in outcome.probed) < 1.3 * copy
