"""The start-up checks and the audit, shown to fail when they should."""

import json

import pytest
import torch

import launcher
from launcher import Refusal
from tests.support import command, tiny
from tests.support.cases import slow_cases
from tests.support.outcomes import Case


def assert_stopped(outcome, *parts):
    assert all(part in error for error in outcome.errors for part in parts), outcome.errors[0]
    assert not (outcome.run / "model").exists()


@slow_cases(Case(2, "strategy=fsdp", probe="idle_rank", core=True), Case(2, "strategy=ddp", probe="idle_rank"))
def test_a_rank_that_does_nothing_stops_the_run(outcome):
    assert_stopped(outcome, "the audit of step 1 failed", "rank 1", "did none of its planned work")
    assert outcome.json("audit.json")["ok"] is False


@slow_cases(Case(2, "strategy=ddp", probe="same_rows"), Case(2, "strategy=ring", probe="unsplit_rows"))
def test_ranks_that_repeat_each_other_stop_the_run(outcome):
    assert_stopped(outcome, "ranks 0 and 1 repeated each other's work", "data.jsonl:")


@slow_cases(Case(2, "strategy=fsdp", probe="unsharded"), Case(2, "strategy=zero3", method="lora", probe="unsharded"))
def test_a_model_that_is_whole_where_it_should_be_sharded_stops_the_run(outcome):
    assert_stopped(outcome, "not sharded as planned")


@slow_cases(Case(3, "strategy=ddp", sizes=(9,), repeats=4, batch_size=3, steps=2))
def test_duplicate_rows_and_a_short_last_step_are_fine(outcome):
    assert [line["tokens"] for line in outcome.metrics] == [27, 9]
    assert outcome.json("audit.json")["ok"]


@slow_cases(Case(2, "strategy=ddp", steps=1, probe="slow_rank"))
def test_a_straggler_gets_a_warning(outcome):
    assert len(outcome.metrics) == 1
    assert any("rank 1" in line and "as long as the others" in line for line in outcome.probed[0])
    waiting, slow = outcome.json("audit.json")["ranks"]
    assert waiting["busy"] < 0.3 < 0.8 < slow["busy"]


@slow_cases(Case(3, "strategy=pipeline", probe="zeroed_copies"))
def test_a_link_that_corrupts_copies_is_named(outcome):
    assert_stopped(outcome, "Refused (devices): a copy from", "cpu:1 to", "cpu:2 arrived", "NCCL_P2P_DISABLE=1")


WRONG_KERNELS = {
    "wrong_attention_gradient": "attention",
    "wrong_loss": "loss",
    "wrong_4_bit_scales": "4-bit",
    "optimizer_that_ignores_clipping": "optimizer",
    "stale_offload": "host offload",
}


@slow_cases(
    *(
        Case(2, "strategy=ring strategy.offload=activations model.attention=torch", method="qlora", probe=one)
        for one in WRONG_KERNELS
    )
)
def test_a_kernel_that_disagrees_with_plain_arithmetic_is_named(outcome):
    assert_stopped(outcome, "Refused (devices)", f"{WRONG_KERNELS[outcome.case.probe]} kernel is off", "cpu:1")


@slow_cases(Case(2, "strategy=ring", probe="wrong_attention_gradient"))
def test_under_auto_a_wrong_attention_kernel_gives_way_to_the_next(outcome):
    outcome.assert_equals_one_process()
    plan = outcome.json("plan.json")
    assert (plan["attention"], plan["attention_candidates"]) == ("tiled", ["torch-cpu", "tiled"])


@slow_cases(Case(2, "strategy=ddp", probe="shared_device"))
def test_two_ranks_on_one_device_are_refused(outcome):
    assert_stopped(outcome, "Refused (duplicate-job): ranks 0 and 1 are both on")


@slow_cases(Case(1, "strategy=ddp train.recompute=none", probe="out_of_memory"))
def test_running_out_of_memory_is_explained_with_the_next_fix(outcome):
    assert_stopped(outcome, "ran out of memory during step 1", "The plan predicted", "Next, add: ", "--memory-limit")


NEVER_JOINS = """
import os, time, torch.distributed as dist, launcher
if os.environ["RANK"] == "1":
    dist.all_gather = lambda *args: time.sleep(600)
launcher.train(None, {overrides}, cpu_ranks=2, stall_timeout=3)
"""


@pytest.mark.slow
def test_a_rank_that_never_joins_the_first_collective_fails_the_checks_with_advice(chat_model, tmp_path):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(20))
    script = tmp_path / "script.py"
    script.write_text(NEVER_JOINS.format(overrides=[f"model.name={chat_model}", f"data.path={data}"]))
    arguments = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", script.stem)
    finished = command.run(*arguments, program=command.TORCHRUN, cwd=tmp_path)
    assert finished.stderr.count("Refused (devices): rank 1 made no progress for 3 s during the start-up checks") == 1
    assert "NCCL_P2P_DISABLE=1" in finished.stderr


@pytest.mark.slow
def test_doctor():
    finished = command.run("doctor", "--cpu-ranks", 2, "--json")
    report = json.loads(finished.stdout)
    assert (finished.returncode, report["ok"], len(report["devices"])) == (0, True, 2)
    assert report["versions"]["torch"] == torch.__version__
    assert report["kernels"] == ["torch-cpu attention in fp32", "tiled attention in fp32"]


@pytest.mark.slow
def test_a_job_too_large_for_one_rank_or_for_copies_trains_on_two_within_the_limit(tmp_path):
    model = tiny.save_model(tmp_path / "model", "heavy")
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(*[64] * 4))
    job = [f"model.name={model}", f"data.path={data}", "data.packing=false", "train.batch_size=2"]
    limit = 260 * 2**20
    for ranks, overrides, code in [(1, [], "does-not-fit"), (2, ["strategy=ddp"], "replicates")]:
        with pytest.raises(Refusal) as raised:
            launcher.train(None, [*job, *overrides], cpu_ranks=ranks, memory_limit=limit)
        assert raised.value.code == code
    run = launcher.train(None, job, cpu_ranks=2, memory_limit=limit)
    ranks = json.loads((run / "audit.json").read_text())["ranks"]
    assert all(0.9 * rank["planned_peak_bytes"] < rank["peak_bytes"] < limit for rank in ranks)
