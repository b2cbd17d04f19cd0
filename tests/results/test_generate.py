"""`generate` gives what transformers' own greedy search gives from the exported model."""

import json
import os
import pty
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

import launcher
from launcher import BadInput, Refusal
from launcher.results.generation.prompts import checked_prompts
from launcher.runs.checkpoints.choosing import CheckpointChoice, held_checkpoint
from launcher.runs.checkpoints.store import CheckpointStore
from tests.support import command, reference, tiny
from tests.support.cases import ROOT, in_whole_matrix, slow_cases
from tests.support.corpora import settings
from tests.support.fork_server import warm_starts
from tests.support.in_process import read_prompts
from tests.support.outcomes import Case
from tests.support.reference import greedy
from tests.support.tokenizer import chat

PROMPTS = ["What now?", "Say 12, please."]
PLAIN = Case(2, "strategy=fsdp output.save_every=1", method="lora", has_tokenizer=True)


@slow_cases(
    replace(PLAIN, core=True),
    *(
        Case(2, f"strategy=fsdp {more}", architecture, method, has_tokenizer=True)
        for architecture, method, more in [
            ("gpt2", "full", ""),
            ("llama", "qlora", "method.dora=true"),
            ("mixtral", "qlora", "method.experts=true"),
            ("qwen3_5", "lora", ""),
            ("gemma3", "full", ""),
            ("nemotron_h", "lora", ""),
        ]
    ),
)
def test_it_equals_transformers_on_the_export_and_on_the_base(outcome, tmp_path):
    assert len(outcome.metrics) == 3
    merged = launcher.export(outcome.run, tmp_path / "tuned", merge=True)
    replies = launcher.generate(outcome.run, PROMPTS, max_new_tokens=12, base=True, cpu_ranks=1)
    for prompt, found in zip(PROMPTS, replies, strict=True):
        assert (found["tokens"], found["reply"]) == greedy(reference.load(merged), merged, prompt)
        assert (found["base_tokens"], found["base_reply"]) == greedy(outcome.start(), outcome.model, prompt)
    assert any(found["tokens"] != found["base_tokens"] for found in replies)


@slow_cases(Case(2, "strategy=ddp train.precision=bf16", method="lora", has_tokenizer=True))
def test_in_16_bits_it_equals_peft_on_the_adapter(outcome):
    assert len(outcome.metrics) == 3
    model = reference.load(outcome.model, outcome.run / "model", dtype=torch.bfloat16, attn_implementation="sdpa")
    (found,) = launcher.generate(outcome.run, PROMPTS[0], max_new_tokens=24, cpu_ranks=1)
    assert found["tokens"] == greedy(model, outcome.model, PROMPTS[0], 24)[0]


@slow_cases(Case(2, "strategy=fsdp", "deep", "lora", sizes=(9, 9), steps=1, has_tokenizer=True))
def test_a_model_too_large_for_one_device_is_spread_over_several(outcome, messages):
    assert len(outcome.metrics) == 1
    options = {"max_new_tokens": 4, "memory_limit": int(0.6 * (outcome.model / "model.safetensors").stat().st_size)}
    with pytest.raises(Refusal, match="is free on 1 CPU rank"):
        launcher.generate(outcome.run, PROMPTS[0], cpu_ranks=1, **options)
    (found,) = launcher.generate(outcome.run, PROMPTS[0], cpu_ranks=4, **options)
    assert "spread over 2 CPU ranks" in messages.text
    assert found["tokens"] == greedy(outcome.result(), outcome.model, PROMPTS[0], 4)[0]


ON_TWO_KINDS_OF_DEVICE = """
import json, sys, torch, launcher
from launcher.results.generation import answering, placement
from launcher.hardware.devices import Device
from tests.support.simulated import backend
def place(model, traits, hardware, *_):
    first, second = hardware.devices
    return [placement.Copy((*[first] * (len(traits.layers) - 1), second), rows=2, cache_bytes=2**30)]
answering.place_copies = place
Device.torch_device = lambda device: backend.DEVICE if device.index else torch.device("cpu")
print(json.dumps(launcher.generate(sys.argv[1], sys.argv[2:], max_new_tokens=12, base=True, cpu_ranks=2)))
"""


@slow_cases(Case(2, "strategy=fsdp", "gemma4-small", "lora", has_tokenizer=True), *in_whole_matrix(PLAIN))
def test_a_layer_on_another_device_gets_all_its_inputs_there(outcome):
    """The last layer is on the simulated device, whose tensors cannot be mixed with the CPU's."""
    finished = command.run(ON_TWO_KINDS_OF_DEVICE, outcome.run, *PROMPTS, program=[sys.executable, "-c"], cwd=ROOT)
    assert finished.returncode == 0, finished.stderr
    expected = [greedy(outcome.result(), outcome.model, prompt)[0] for prompt in PROMPTS]
    assert [reply["tokens"] for reply in json.loads(finished.stdout)] == expected


@slow_cases(PLAIN)
def test_the_command_prints_replies_to_arguments_a_pipe_and_a_terminal(outcome):
    tuned, base = (
        [greedy(model, outcome.model, prompt)[1] for prompt in PROMPTS] for model in (outcome.result(), outcome.start())
    )
    words = ["generate", str(outcome.run), "--max-new-tokens", "12"]
    hidden = {"CUDA_VISIBLE_DEVICES": ""}

    def printed(*more, warning=b"", **options):
        with warm_starts():
            done = subprocess.run(
                [*command.MODULE, *words, *more], capture_output=True, env=os.environ | hidden, **options
            )
        assert done.returncode == 0, done.stderr
        assert b"This runs on the CPU" in done.stderr and warning in done.stderr
        return done.stdout.decode()

    assert printed(PROMPTS[0]) == f"{tuned[0]}\n"
    printed("metrics.jsonl", warning=b"put --file before it", cwd=outcome.run)
    both = [f"> {prompt}\nBase:  {old}\nTuned: {new}\n" for prompt, old, new in zip(PROMPTS, base, tuned, strict=True)]
    assert printed("--base", input="\r\n".join(PROMPTS).encode()) == "\n".join(both)
    ours, theirs = pty.openpty()
    os.write(ours, f"{PROMPTS[0]}\n\n{PROMPTS[1]}\n\x04".encode())
    assert printed(stdin=theirs) == f"{tuned[0]}\n{tuned[1]}\n"


@slow_cases(PLAIN)
def test_sampling_follows_its_seed_and_a_raw_prompt_has_no_template(outcome):
    def tokens(**options):
        return launcher.generate(outcome.run, PROMPTS[0], max_new_tokens=12, cpu_ranks=1, **options)[0]["tokens"]

    assert tokens(temperature=2) == tokens(temperature=2) != tokens(temperature=2, seed=1)
    ids = AutoTokenizer.from_pretrained(outcome.model)(PROMPTS[0], return_tensors="pt")["input_ids"]
    expected = outcome.result().eval().generate(input_ids=ids, do_sample=False, max_new_tokens=12)
    assert tokens(raw=True) == expected[0, ids.shape[1] :].tolist()


@slow_cases(Case(2, "strategy=ddp output.save_every=1 train.seed=1"))
def test_a_checkpoint_stays_whole_while_its_run_deletes_it(outcome):
    assert len(outcome.metrics) == 3
    with held_checkpoint(outcome.run, CheckpointChoice(step=2)) as checkpoint:
        CheckpointStore(outcome.run).empty()
        assert type(checkpoint).verified(checkpoint.path).manifest.step == 2
    assert not checkpoint.path.exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("prompts.txt", "\ufeffWhat now?\r\n\r\nSay 12, please."),
        ("prompts.csv", 'Id,Customer Question,Answer\n1,What now?,a\n2,"Say 12, please.",b\n'),
        ("prompts.csv", "Anything\nWhat now?\nSay 12, please.\n"),
        ("prompts.jsonl", '{"prompt": "What now?"}\n{"question": "Say 12, please.", "id": 2}\n'),
    ],
)
def test_prompts_come_from_lines_and_from_rows(tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    assert (
        read_prompts(tmp_path / name, settings("data.path=a.csv", "data.columns.prompt=Customer Question")) == PROMPTS
    )


def test_a_row_is_asked_as_it_would_be_trained_on_and_unknown_columns_are_named(tmp_path):
    turns, tools = chat("a", "b", "c", "d")["messages"], [{"type": "function", "function": {"name": "f"}}]
    rows = [{"messages": turns, "tools": tools}, {"question": "a", "system": "s"}]
    rows += [{"instruction": "Translate", "input": "Bonjour"} | reply for reply in ({}, {"output": "Hello"})]
    whole, with_system, *asked = read_prompts(tiny.write_jsonl(tmp_path / "rows.jsonl", rows), settings())
    assert (whole.messages, whole.tools, asked) == (turns[:3], tools, ["Translate\n\nBonjour"] * 2)
    assert with_system.messages == [{"role": "system", "content": "s"}, turns[0]]
    assert [prompt.messages for prompt in checked_prompts(turns)] == [turns[:3]]
    (tmp_path / "other.csv").write_text("one,two\na,b\n")
    with pytest.raises(BadInput, match="no column of prompts, only 'one', 'two'"):
        read_prompts(tmp_path / "other.csv", settings())
