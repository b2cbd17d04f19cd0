"""Planning by time and cost: tables of machines, the fewest GPUs, fixes' times, larger batches and ties."""

import html
import json
import math
import re
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import launcher
from launcher import BadInput, Refusal
from launcher.cli.main import app
from launcher.parallel.mesh import Layout
from launcher.planning.costs.tracing.tracer import Tracer
from launcher.reporting.plan import describe_plan
from tests.support import tiny
from tests.support.planning import answer, applying, comparison

# The model's weights, gradients and optimizer state take 8.5 GiB.
JOB = ["method=full", "data.max_length=512"]
MACHINES = ["1x6GiB", "1x24GiB", "2x2x24GiB"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    shape = {"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 24, "num_key_value_heads": 4}
    shape |= {"head_dim": 128, "num_hidden_layers": 4, "vocab_size": 30000, "max_position_embeddings": 4096}
    tiny.tiny_config("qwen", **shape, dtype="bfloat16").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def job(folder):
    return [f"model.name={folder}", *JOB]


@pytest.fixture(scope="module")
def table(job):
    overrides = [*job, "train.batch_size=16", "train.epochs=2", "output.save_every=1000", "output.dir='<b>&run'"]
    return launcher.plan(None, overrides, gpus=MACHINES, price=[1, 2, 3], tokens="20M")


def test_a_machine_that_does_not_fit_is_a_row(table):
    rows = json.loads(json.dumps(table.as_json()))["machines"]
    assert [(row["machine"], row["ok"], row["fits"]) for row in rows] == [
        ("1x6GiB", False, False),
        ("1x24GiB", True, True),
        ("2x2x24GiB", True, True),
    ]
    assert (rows[0]["refusal"]["code"], rows[2]["gpus"], rows[2]["nodes"]) == ("does-not-fit", "2x24GiB", 2)
    lines = str(table).splitlines()
    assert [line.split()[:2] for line in lines[1:4]] == [["1x6GiB", "no"], ["1x24GiB", "yes"], ["2x2x24GiB", "yes"]]
    assert lines[0].split()[-4:] == ["Tokens/s", "Time", "GPU-hours", "Cost"]
    assert "1x6GiB is refused (does-not-fit)" in str(table)
    fastest = min(rows[1:], key=lambda row: row["total_seconds"])["machine"]
    assert f"Fastest: {fastest}. Cheapest: 1x24GiB." in str(table)


def test_a_row_is_the_plan_of_its_machine_alone(table, job):
    alone = answer(None, [*job, "train.batch_size=16"], gpus="2x24GiB", nodes=2)
    row = table[2].plan
    assert (row.choice, row.devices, row.step_seconds) == (alone.choice, alone.devices, alone.step_seconds)


@pytest.mark.parametrize(("index", "gpus", "nodes", "price"), [(1, 1, 1, 2), (2, 4, 2, 3)])
def test_the_total_counts_steps_loading_and_saving_and_the_cost_follows(table, index, gpus, nodes, price):
    plan = table[index].plan
    shown = plan.as_json()
    steps = 2 * math.ceil(math.ceil(20e6 / 512) / 16)
    assert shown["steps"] == steps == 4884
    assert shown["tokens_per_second"] == pytest.approx(16 * 512 / shown["step_seconds"])
    # At 1 GB/s: bf16 weights are read, five checkpoints of 12 bytes a parameter are written, and then the bf16 result.
    gigabytes = plan.parameters / 1e9
    share = min(1, gpus / nodes / plan.layout.shard / plan.layout.pipeline)
    assert shown["loading_seconds"] == pytest.approx(2 * gigabytes * share)
    assert shown["saving_seconds"] == pytest.approx(5 * 12 * gigabytes / nodes + 2 * gigabytes)
    total = steps * shown["step_seconds"] + shown["loading_seconds"] + shown["saving_seconds"]
    assert shown["total_seconds"] == pytest.approx(total)
    assert shown["gpu_hours"] == pytest.approx(total * gpus / 3600)
    assert shown["cost"] == pytest.approx(total * gpus / 3600 * price)
    assert re.search(r"to load and .* to save \(modelled\)", str(plan))


def test_a_notebook_shows_users_text_as_text(table):
    plan = table[1].plan
    assert repr(plan) == str(plan) and "It fits, with" in repr(plan) and "<b>&run" in repr(plan)
    assert html.escape("<b>&run") in plan._repr_html_() and "<b>&run" not in plan._repr_html_()
    noted = replace(table, machines=(replace(table[1], plan=replace(plan, notes=("<script>\x1b[2J",))),))
    assert "&lt;script&gt;" in noted._repr_html_() and "<script>" not in noted._repr_html_()
    assert "\x1b" not in repr(noted)
    assert table._repr_html_().count("<tr>") == 1 + len(MACHINES)
    assert "It does not fit: the GPU is" in repr(table[0].refusal.plan)


def test_tokens_and_steps_cannot_both_set_the_length(job):
    with pytest.raises(BadInput, match=r"train\.steps=null"):
        launcher.plan(None, [*job, "train.steps=5"], gpus="1xH100", tokens="1M")


@pytest.mark.slow
def test_only_a_longest_context_past_the_trained_length_gets_a_note(job):
    overrides = [*job, "method=lora", "train.tile=false", "train.pair_layers=false", "train.recompute=none"]
    roomy, tight = (answer(None, overrides, longest=True, gpus=gpus) for gpus in ("1x24GiB", "1x4GiB"))
    assert tight.max_context <= roomy.trained_length == 4096 < roomy.max_context
    assert "past the 4,096 that this model was trained for" in describe_plan(roomy)
    assert "is past" not in describe_plan(tight)


@pytest.mark.parametrize(("gain", "strategy"), [(1.02, "fsdp"), (1.05, "ddp")])
def test_a_tie_goes_to_the_layout_that_splits_no_sequence(job, gain, strategy):
    asked = comparison(None, job, gpus="2xH100")
    by_layout = {candidate.choice.layout: candidate for candidate in asked.candidates}
    split = replace(by_layout[Layout(context=2)], seconds=1)
    sharded = replace(by_layout[Layout(data=2, shard=2)], seconds=gain)
    asked.candidates = [split, sharded]
    assert asked.best.choice.strategy == strategy


@pytest.mark.slow
def test_a_fix_takes_the_time_that_it_says(job):
    asked = (None, [*job, "train.steps=500"])
    refusal = answer(*asked, gpus="1x8GiB")
    assert len(refusal.fixes) >= 3
    for fix in refusal.fixes:
        plan = applying(fix, *asked, gpus="1x8GiB")
        times = (plan.step_seconds, plan.tokens_per_second, plan.total_seconds, plan.gpu_hours)
        assert (fix.step_seconds, fix.tokens_per_second, fix.total_seconds, fix.gpu_hours) == times
    assert len(re.findall(r"a step, [\d,.]+ tokens/s, .* in all", refusal.describe())) == len(refusal.fixes)


@pytest.mark.slow
def test_fewest_finds_the_first_size_that_fits_though_a_larger_one_does_not(job):
    def fits(overrides, **flags):
        try:
            return comparison(None, overrides, **flags).best.fits
        except Refusal:
            return False

    # Groups of 3 suit only 3 and 6 GPUs, so a bisection that tried 4 would miss the answer.
    overrides = [*job, "strategy=fsdp", "strategy.shard=3", "train.batch_size=16"]
    assert [count for count in range(1, 9) if fits(overrides, gpus=f"{count}x12GiB")] == [3, 6]
    assert launcher.plan(None, overrides, gpus=["fewest:12GiB"])[0].machine == "3x12GiB"

    overrides = [*job, "train.batch_size=16"]
    plan = launcher.plan(None, overrides, gpus="fewest:2x6GiB")
    assert plan.gpus == "2x6GiB" and plan.nodes > 1 and plan.fits
    assert not any(fits(overrides, gpus="2x6GiB", nodes=nodes) for nodes in range(1, plan.nodes))
    assert f"The fewest that fit are --gpus 2x6GiB --nodes {plan.nodes}." in plan.notes


@pytest.mark.slow
def test_a_larger_batch_gains_what_the_note_says(job):
    table = launcher.plan(None, job, gpus=["1xH100", "4x8xH100"])
    one, many = (row.plan for row in table)
    assert (one.larger_batches, [batch.batch_size for batch in many.larger_batches]) == ((), [32, 64, 128])
    assert "4x8xH100: A larger batch would be faster" in str(table)
    replanned = answer(None, [*job, "train.batch_size=128"], gpus="8xH100", nodes=4)
    assert many.larger_batches[-1].tokens_per_second == replanned.tokens_per_second
    # 1,172 sequences make 36 steps of 32, and too few of 64.
    (small,) = launcher.plan(None, job, gpus=["4x8xH100"], tokens="600k")
    assert [batch.batch_size for batch in small.plan.larger_batches] == [32]


@pytest.mark.slow
def test_machines_with_the_same_kernels_share_their_traces(job, monkeypatch):
    traced = []
    run = Tracer._run
    monkeypatch.setattr(Tracer, "_run", lambda tracer, *variant: traced.append(variant) or run(tracer, *variant))
    launcher.plan(None, job, gpus=["2xH100", "4xH100", "2xH200", "fewest:H100"])
    assert len(traced) == len(set(traced)) > 0


@pytest.mark.slow
def test_the_command_prints_one_table_and_exits_3_only_if_nothing_fits(job):
    def run(*flags):
        return CliRunner().invoke(app, ["plan", *job, "strategy=ddp", *flags])

    some = run("--gpus", "1x6GiB", "--gpus", "1xH100", "--price", "H100=2")
    assert some.exit_code == 0, some.output
    assert re.search(r"Cost/1M tokens\n1x6GiB +no .*\n1xH100 +yes +ddp", some.stdout)
    none = run("--gpus", "1x6GiB,fewest:1x4GiB", "--json")
    shown = json.loads(none.stdout)
    assert (none.exit_code, shown["ok"], shown["refusal"]["code"]) == (3, False, "does-not-fit")
    assert shown["machines"][1]["refusal"]["message"].startswith("no number of these GPUs fits, up to 64x1x4GiB")
    refused = json.loads(run("--gpus", "1x6GiB", "--tokens", "1M", "--price", "2", "--json").stdout)
    assert [fix["cost"] / fix["gpu_hours"] for fix in refused["refusal"]["fixes"]][:2] == [2, 2]


@pytest.mark.slow
def test_tokens_give_the_steps_of_real_data_of_that_size_and_read_none(chat_model, tmp_path):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(*[32] * 300))
    overrides = [f"model.name={chat_model}", "data.max_length=32", "train.epochs=1.5", f"data.path={data}"]
    real = launcher.plan(None, overrides, cpu_ranks=1)
    data.write_text('{"no": "such shape"}\n')
    stood_in = launcher.plan(None, overrides, cpu_ranks=1, tokens=32 * 300)
    assert (stood_in.batch_size, stood_in.steps) == (real.batch_size, real.steps) == (8, 57)
    assert stood_in.total_seconds == pytest.approx(real.total_seconds)
