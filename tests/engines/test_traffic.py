"""What a step sends between ranks, when it waits for the device, and how its rows are dealt."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from launcher.data.batches import assign_micro_batches
from tests.support.cases import in_whole_matrix, slow_cases
from tests.support.outcomes import Case
from tests.support.planning import answer

THREE_PASSES = {"batch_size": 6, "sizes": (23, 9, 40, 5, 31, 2), "probe": "traffic_by_pass"}
# Three layers and the root, which holds the tied embedding.
UNITS = 4


@slow_cases(
    *(
        Case(2, f"strategy=fsdp strategy.keep_gathered={kept} train.micro_batch_size=1", **THREE_PASSES)
        for kept in ("none", "weights", "all")
    )
)
def test_what_stays_gathered_is_sent_once_a_step(outcome):
    outcome.assert_holds_its_share(outcome.assert_equals_one_process())
    gathers, reductions = {
        "none": ([2 * UNITS - 1] * 3, [UNITS] * 3),
        "weights": ([UNITS, 0, 0], [UNITS] * 3),
        "all": ([UNITS, 0, 0], [0, 0, UNITS]),
    }[outcome.json("plan.json")["keep_gathered"]]
    for passes in outcome.probed:
        assert [counts[:2] for counts in passes] == [list(pair) for pair in zip(gathers, reductions, strict=True)]


@slow_cases(
    Case(2, "strategy=ddp train.micro_batch_size=1", **THREE_PASSES),
    Case(
        4,
        "strategy=ring strategy.context_parallel=2 strategy.shard=2 strategy.keep_gathered=none "
        "train.micro_batch_size=1",
        **THREE_PASSES,
    ),
)
def test_copies_sum_their_gradients_only_in_the_last_pass(outcome):
    outcome.assert_equals_one_process()
    for passes in outcome.probed:
        assert [bool(counts[2]) for counts in passes] == [False, False, True]


@slow_cases(
    Case(2, "strategy=ring strategy.keep_gathered=all train.micro_batch_size=1 train.recompute=2", "mixtral", "qlora"),
    Case(2, "strategy=fsdp strategy.keep_gathered=weights train.micro_batch_size=1", "qwen", eval_sizes=(9, 7, 5)),
    Case(4, "strategy=fsdp strategy.shard=2 strategy.keep_gathered=all train.micro_batch_size=1", "gpt2", batch_size=8),
)
def test_keeping_gathered_leaves_the_result_alone(outcome):
    outcome.assert_equals_one_process()


def test_the_planner_keeps_weights_gathered_where_links_are_slow_and_there_is_room():
    job = ["model.name=meta-llama/Llama-3.1-8B", "method=full", "strategy=fsdp", "train.batch_size=64"]
    job += ["train.micro_batch_size=1"]
    kept, sent = (
        answer(None, [*job, *more], gpus="8xA100-80GB", link="pcie") for more in ([], ["strategy.keep_gathered=none"])
    )
    assert kept.keep_gathered == "all"
    assert kept.step_seconds < 0.95 * sent.step_seconds
    assert answer(None, job, gpus="8xA100-40GB", link="pcie").keep_gathered != "all"
    assert answer(None, [*job, "train.batch_size=8"], gpus="8xA100-80GB", link="pcie").keep_gathered == "none"


@slow_cases(
    *(
        Case(2, f"strategy={strategy} optimizer.name=adamw train.clip=1", packing=True, probe="order_of_a_step")
        for strategy in ("ddp", "ring", "ulysses", "pipeline", *in_whole_matrix("fsdp"))
    )
)
def test_a_step_reads_no_value_until_it_is_queued_and_the_next_is_ready(outcome):
    assert len(outcome.metrics) == 3
    step = ["passes", "update", "data", "read"]
    for events in outcome.probed:
        assert [event for event, _ in itertools.groupby(events)] == ["data", *step, *step, "passes", "update", "read"]


def test_rows_are_dealt_so_that_no_rank_always_has_the_longer():
    assert assign_micro_batches([8, 7, 6, 5], 2, 2, 1) == [[[0], [3]], [[1], [2]]]


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 5))
def test_ranks_loads_differ_by_at_most_one_row(sizes, ranks):
    hands = assign_micro_batches(sizes, ranks, -(-len(sizes) // ranks), 1)
    loads = [sum(sizes[index] for indices in hand for index in indices) for hand in hands]
    assert sum(loads) == sum(sizes)
    assert max(loads) - min(loads) <= max(sizes)


@slow_cases(
    Case(4, "strategy=ring strategy.shard=2 strategy.context_parallel=2", steps=1, probe="groups_by_first_use"),
    Case(4, "strategy=pipeline strategy.stages=2", steps=1, probe="groups_by_first_use"),
)
def test_every_group_is_used_before_the_weights_take_the_memory_and_outlasts_a_slow_rank(outcome):
    assert outcome.metrics
    for before, used in outcome.probed:
        assert before == used
        # A rank may wait for hours while another saves. The short one is the link check's.
        assert sorted(used.values()) == [0, 7, 7, 7]


@slow_cases(Case(1, "strategy=ddp", "bloom", steps=1, batch_size=2, probe="cudnn_for_stock_attention"))
def test_documents_of_every_length_are_kept_from_cudnn_and_the_callers_setting_returns(outcome):
    assert outcome.metrics
    assert outcome.probed == [[False, False, True]]
