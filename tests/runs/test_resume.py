"""A run that is stopped and resumed equals one that was not, on the same layout and on others."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support import reference, tiny
from tests.support.cases import Launches, cases, sampled_cases, slow_cases
from tests.support.outcomes import Case
from tests.support.resuming import FIXTURES

ADAMW = "optimizer.name=adamw optimizer.lr=0.002 optimizer.schedule=cosine"
# Ten rows in steps of four: step 3 is short and ends the first epoch, and step 4 lies in the second.
RANDOM = f"{ADAMW} model.dropout=0.1 data.shuffle=true train.clip=1"


def weights(run):
    (file,) = (run / "model").glob("*.safetensors")
    return load_file(file)


def assert_bit_for_bit(outcome):
    def without_times(lines):
        return [{key: value for key, value in line.items() if key not in ("seconds", "mfu")} for line in lines]

    unbroken = outcome.run.with_name("unbroken")
    assert without_times(outcome.metrics) == without_times(tiny.read_jsonl(unbroken / "metrics.jsonl"))
    torch.testing.assert_close(weights(outcome.run), weights(unbroken), atol=0, rtol=0)


@sampled_cases(
    Case(3, f"strategy=ddp train.micro_batch_size=1 {RANDOM}", "gpt2", steps=6, probe="broken_twice"),
    *(
        Case(
            2,
            f"strategy={strategy} {RANDOM} {more}",
            architecture,
            method,
            steps=6,
            probe="broken_once",
            core=strategy == "ring",
        )
        for strategy, architecture, method, more in [
            ("fsdp", "wide", "full", "optimizer.name=adamw8bit strategy.offload=optimizer"),
            ("pipeline", "llama", "full", "optimizer.name=lion"),
            ("zero3", "wide", "full", "optimizer.name=adamw8bit"),
            ("zero3", "llama", "full", "train.precision=bf16"),
            ("ring", "llama", "qlora", ""),
            ("fsdp", "llama", "full", "train.precision=bf16-pure optimizer.weight_decay=0.1"),
            ("zero3", "llama", "full", "train.precision=bf16-pure"),
            ("ddp", "llama", "lora", "train.precision=bf16-pure optimizer.name=sgd"),
        ]
    ),
)
def test_on_the_same_layout_it_is_bit_for_bit(outcome):
    assert_bit_for_bit(outcome)
    stops = [(3, "SIGTERM", 75), (4, "SIGUSR2", 75)] if "twice" in outcome.case.probe else [(4, "SIGTERM", 75)]
    assert outcome.probed == [stops] * outcome.case.ranks
    assert [path.name for path in sorted((outcome.run / "checkpoints").iterdir())] == ["step-00000004", "step-00000006"]


@slow_cases(
    Case(2, f"strategy=fsdp {ADAMW} train.precision=fp16", method="lora", steps=6, probe="broken_after_an_overflow")
)
def test_the_loss_scale_and_a_skipped_step_are_remembered(outcome):
    assert_bit_for_bit(outcome)
    assert outcome.probed[0] == ([2**16] * 2 + [2**15] * 4) * 2


def train_with_cosine(model, steps, optimizer):
    """A step's rate is that of the schedule when it begins."""
    peak, lines = optimizer.param_groups[0]["lr"], []
    for done, documents in enumerate(steps):
        optimizer.param_groups[0]["lr"] = peak * (1 + math.cos(math.pi * done / len(steps))) / 2
        lines += reference.train(model, [documents], optimizer)
    return lines


@pytest.mark.slow
def test_around_every_strategy_and_rank_count_it_equals_one_process(tmp_path):
    run = tmp_path / "run"
    legs = [(2, ["ddp"]), (3, ["fsdp"]), (2, ["pipeline", "zero3", "ring"]), (1, ["auto"])]
    ends = []
    for number, (ranks, strategies) in enumerate(legs):
        leg = [
            Case(ranks, f"strategy={s} {ADAMW} output.dir={run}", steps=12, probe="stop_at_even_steps")
            for s in strategies
        ]
        (tmp_path / str(number)).mkdir()  # With its own copy of the model and the data.
        launches = Launches(tmp_path / str(number))
        ends += [launches.outcome(case, beside=leg).errors[0] for case in leg]
    assert [end and end.split(".")[1].split()[1] for end in ends] == ["2", "4", "6", "8", "10", None], ends

    outcome = launches.outcome(leg[0])
    outcome.run, model = run, outcome.start()
    expected = train_with_cosine(model, outcome.steps(), torch.optim.AdamW(model.parameters(), 0.002, weight_decay=0))
    assert [line["loss"] for line in outcome.metrics] == pytest.approx([line["loss"] for line in expected], abs=1e-5)
    torch.testing.assert_close(reference.trainable(outcome.result()), reference.trainable(model), atol=1e-5, rtol=0)


@cases(Case(2, "strategy=ddp output.save_every=2 output.keep=3", steps=7, probe="lengthened_on_zero3"))
def test_more_steps_continue_a_finished_run_and_replace_its_model(outcome):
    outcome.assert_equals_one_process()
    first = load_file(outcome.run.with_name("first model") / "model.safetensors")
    assert not torch.equal(first["model.norm.weight"], weights(outcome.run)["model.norm.weight"])
    assert [path.name[-1] for path in sorted((outcome.run / "checkpoints").iterdir())] == ["4", "6", "7"]
    assert sum(rank["tokens"] for rank in outcome.json("audit.json")["ranks"]) == sum(
        line["tokens"] for line in outcome.metrics[3:]
    )


@slow_cases(
    Case(2, "strategy=fsdp optimizer.name=adamw8bit optimizer.lr=0.003", "wide", steps=6, probe="lengthened_on_zero3")
)
def test_8_bit_state_moves_to_another_layout_within_its_own_rounding(outcome):
    def moved(forgets):
        model = outcome.start()
        for part in (outcome.steps()[:3], outcome.steps()[3:]) if forgets else (outcome.steps(),):
            reference.train(model, part, torch.optim.AdamW(model.parameters(), 0.003, weight_decay=0))
        return flat(model) - flat(outcome.start())

    def flat(model):
        return torch.cat([value.flatten() for value in reference.trainable(model).values()])

    assert len(outcome.metrics) == 6
    found, expected = flat(outcome.result()) - flat(outcome.start()), moved(forgets=False)
    assert (found - expected).norm() < 0.1 * expected.norm() < (moved(forgets=True) - expected).norm() / 3


@slow_cases(Case(1, "", probe="from_format_1"))
def test_a_run_of_format_1_resumes(outcome):
    """The fixture stopped after step 2 of 5, on two ranks of fsdp. It must never be made again."""
    folder = outcome.run.parent
    assert json.loads((FIXTURES / "format-1/run/checkpoints/step-00000002/checkpoint.json").read_text())["version"] == 1
    model, batches = reference.load(folder / "model"), reference.batches(tiny.read_jsonl(folder / "data.jsonl"), 4)
    optimizer = torch.optim.AdamW(model.parameters(), 0.002, weight_decay=0)
    expected = train_with_cosine(model, [next(batches) for _ in range(5)], optimizer)
    assert [line["loss"] for line in outcome.metrics] == pytest.approx([line["loss"] for line in expected], abs=1e-5)
    torch.testing.assert_close(reference.trainable(outcome.result()), reference.trainable(model), atol=1e-5, rtol=0)
    assert sum(rank["tokens"] for rank in outcome.json("audit.json")["ranks"]) == sum(
        line["tokens"] for line in expected[2:]
    )


@slow_cases(
    *(Case(2, f"strategy={s} {ADAMW}", "deep", sizes=(9, 9), steps=1, probe="saving_peaks") for s in ("fsdp", "zero3"))
)
def test_saving_holds_about_a_layer_at_a_time(outcome):
    assert len(outcome.metrics) == 1
    layer = (outcome.model / "model.safetensors").stat().st_size / 24
    assert all(len(peaks) == 2 and max(peaks) < 3 * layer for peaks in outcome.probed), outcome.probed
    shutil.rmtree(outcome.run)
