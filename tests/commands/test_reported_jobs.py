"""Jobs that users could not run: each planned on the real architecture, and trained at a tiny size."""

import json
import re

import pytest

import launcher
from launcher import Refusal
from launcher.reporting.plan import describe_plan
from tests.support import command
from tests.support.cases import slow_cases
from tests.support.gpus import card
from tests.support.outcomes import Case
from tests.support.planning import answer, applying, assert_sound

pytestmark = pytest.mark.slow
GIB = 2**30


def test_starcoder_fits_its_whole_context_on_six_cards_and_no_more():
    plan = assert_sound(answer("starcoder-qlora-8k", [], longest=True, gpus="6xA100-40GB"))
    assert (plan.longest_row, plan.max_context, len(plan.devices)) == (8192, 8192, 6)
    refusal = answer("starcoder-qlora-8k", ["data.max_length=16384"], gpus="6xA100-40GB")
    assert (refusal.code, refusal.fixes[0].overrides) == ("unsupported", ("data.max_length=8192",))
    assert "position table ends at 8,192" in refusal.message


def test_starcoders_written_map_is_accepted_and_a_better_split_is_shown():
    stages = [stage for stage, count in enumerate((2, 8, 7, 8, 8, 7)) for _ in range(count)]
    written = {f"transformer.{name}": 0 for name in ("wte", "wpe", "drop")} | {"lm_head": 0, "transformer.ln_f": 5}
    written |= {f"transformer.h.{layer}": stage for layer, stage in enumerate(stages)}
    overrides = ["strategy=pipeline", f"strategy.device_map={json.dumps(written)}"]
    plan = assert_sound(answer("starcoder-qlora-8k", overrides, gpus="6xA100-40GB"))
    assert plan.stage_boundaries == (0, 2, 10, 17, 25, 33, 40)
    better = re.search(r"A better split: strategy.device_map=auto gives ([\d, ]+) layers", describe_plan(plan))
    sizes = [int(size) for size in better[1].split(",")]
    assert (len(sizes), sum(sizes), sizes[0] >= 5) == (6, 40, True)


def test_starcoders_misspelt_variable_is_named(install_cards, monkeypatch):
    install_cards(*(card(f"GPU-{index}") for index in range(6)))
    monkeypatch.setenv("CUDA_VISIBILE_DEVICES", "0,1,2,3,4,5")
    with pytest.raises(Refusal, match="CUDA_VISIBILE_DEVICES"):
        launcher.plan("starcoder-qlora-8k")


@pytest.mark.parametrize("cards", [4, 5, 8])
def test_vicuna_is_sharded_and_keeps_128_rows_on_any_number_of_cards(cards):
    plan = assert_sound(answer("vicuna-13b-full", [], gpus=f"{cards}xA100-80GB"))
    assert plan.batch_size == 128
    assert all(device.weights_bytes < 1.15 * 4 * plan.parameters / cards for device in plan.devices)
    assert re.search(
        r"128 sequences per step (=|in) \d data-parallel × \d+ micro-batch(es)? × (up to )?\d+ sequences?",
        describe_plan(plan),
    )


def test_copies_of_vicuna_are_refused_alike_on_any_number_of_cards():
    refusals = [
        answer("vicuna-13b-full", ["strategy=ddp"], gpus=gpus)
        for gpus in ("1x24GiB", "2x24GiB", "8x24GiB", "4xA100-80GB")
    ]
    assert {refusal.code for refusal in refusals} == {"replicates"}
    assert len({refusal.plan.devices[0].needed_bytes for refusal in refusals}) == 1
    assert all("More GPUs will not lower that" in refusal.message and refusal.fixes for refusal in refusals)
    assert refusals[-1].fixes[0].overrides == ("strategy=fsdp",)


def test_65000_tokens_fit_one_large_card_or_two_small_and_a_second_card_doubles_the_context():
    overrides = ["data.max_length=65000", "strategy.offload=none", "train.micro_batch_size=1"]
    one, halves, two = (
        answer("long-context-64k", overrides, longest=True, gpus=gpus)
        for gpus in ("1xA100-80GB", "2xA100-40GB", "2xA100-80GB")
    )
    assert [assert_sound(plan).layout.context for plan in (one, halves)] == [1, 2]
    assert 1.9 < two.max_context / one.max_context < 2.6
    twice = answer("long-context-64k", [*overrides, "data.max_length=130000", "train.recompute=full"], gpus="1xH200")
    once = answer("long-context-64k", [*overrides, "train.recompute=full"], gpus="1xH200")
    assert twice.devices[0].activations_bytes / once.devices[0].activations_bytes == pytest.approx(2, abs=0.02)


def test_whole_rows_on_each_of_two_small_cards_are_refused_as_copies():
    job = ("long-context-64k", ["strategy=fsdp", "data.max_length=128k"])
    refusal = answer(*job, gpus="2xA100-40GB")
    assert refusal.code == "replicates"
    assert assert_sound(applying(refusal.fixes[0], *job, gpus="2xA100-40GB")).layout.context == 2


def test_dbrx_is_told_by_how_much_it_misses_and_three_ways_that_fit():
    refusal = answer("dbrx-full", [], gpus="8xH100")
    assert (refusal.code, refusal.plan.parameters) == ("does-not-fit", 131_596_523_520)
    assert re.search(r"is \d+ GiB over", refusal.message)
    offload, lora, nodes = refusal.fixes
    assert (offload.flags[0], lora.overrides, nodes.flags[0]) == ("--host-memory", ("method=lora",), "--nodes")
    assert [fix.changes_result for fix in refusal.fixes] == [False, True, False]
    # Lion's weights, gradients and state are twelve bytes a parameter.
    assert 12 < int(offload.flags[1].removesuffix("GiB")) * GIB / refusal.plan.parameters < 15
    for fix in refusal.fixes:
        assert (
            max(device.peak_bytes for device in assert_sound(applying(fix, "dbrx-full", [], gpus="8xH100")).devices)
            == fix.peak_bytes
        )
    assert isinstance(answer("dbrx-full", [], gpus="8xH100", nodes=int(nodes.flags[1]) - 1), Refusal)


def test_wizardlm_fits_two_3090s_and_is_told_what_its_rank_costs():
    plan = assert_sound(launcher.plan("wizardlm-30b-qlora", ["train.steps=1000"], gpus="2xRTX3090"))
    assert (plan.trainable_parameters, plan.micro_batch_size, plan.longest_row) == (408_944_640, 2, 2048)
    staged = assert_sound(answer("wizardlm-30b-qlora", ["strategy=pipeline"], gpus="2xRTX3090"))
    assert staged.layout.pipeline == 2 and staged.micro_batches >= 4 * 2
    shown = describe_plan(plan)
    assert "An adapter of rank 256 costs 6.1 GiB" in shown
    assert re.search(r"One GPU would fit it with .*method.rank=\d+", shown)
    assert re.search(r"a step, [\d.]+ (h|days) for 1,000 steps \(an estimate\)", shown)


@pytest.mark.parametrize("length", [8, 16, 32])
def test_the_long_context_recipes_fit_two_consumer_cards(length):
    overrides = [f"data.max_length={length}k"]
    assert (
        launcher.load_recipe(f"long-context-{length}k").data == launcher.load_recipe("long-context-64k", overrides).data
    )
    assert_sound(answer("long-context-64k", overrides, gpus="2xRTX4090"))


def test_the_command_plans_offline_and_prints_only_json(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
    finished = command.run("plan", "dbrx-lora", "--gpus", "8xH100", "--json", env=offline)
    assert finished.returncode == 0, finished.stderr
    plan = json.loads(finished.stdout)
    assert plan.keys() >= {
        "version", "ok", "strategy", "layout", "precision", "recompute", "offload", "device_map", "step_seconds",
        "total_seconds", "batch_size", "micro_batch_size", "micro_batches", "parameters", "trainable_parameters",
        "max_context", "devices", "host_bytes", "disk_bytes", "refusal",
    }  # fmt: skip
    kinds = ("capacity", "peak", "weights", "gradients", "optimizer", "activations", "overhead")
    assert plan["devices"][7].keys() >= {"rank", *(f"{kind}_bytes" for kind in kinds)}
    assert plan["disk_bytes"] > 2 * 131e9


# The cases go on from an adapter, whose form a recipe may not contradict.
AS_THE_ADAPTER = "~method.rank ~method.targets"


@slow_cases(
    Case(3, "strategy=pipeline", "bigcode", "qlora", recipe="starcoder-qlora-8k"),
    Case(3, "strategy=fsdp", "llama-13b", recipe="vicuna-13b-full"),
    Case(2, "strategy=ring", "llama", "lora", recipe="long-context-64k"),
    Case(2, "strategy=fsdp", "dbrx", "lora", recipe="dbrx-lora"),
    Case(2, "strategy=fsdp strategy.offload=all", "dbrx", recipe="dbrx-full"),
    Case(
        2,
        f"strategy=pipeline ~model.special_tokens {AS_THE_ADAPTER}",
        "llama-30b",
        "qlora",
        recipe="wizardlm-30b-qlora",
    ),
    Case(5, "strategy=auto", batch_size=7),
)
def test_each_recipe_trains_its_architecture_at_a_tiny_size(outcome):
    outcome.assert_equals_one_process()
    assert outcome.json("audit.json")["ok"]
