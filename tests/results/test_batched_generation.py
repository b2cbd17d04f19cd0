"""`generate` on many prompts and two ranks gives transformers' replies one at a time, and `--to` resumes."""

import csv
import json
import signal

import peft
import pytest

import launcher
from launcher import BadInput, Refusal
from launcher.results.opening import open_to_run, recipe_of
from tests.support import command, reference, results, tiny
from tests.support.cases import in_whole_matrix
from tests.support.reference import greedy
from tests.support.tokenizer import make_tokenizer

PROMPTS = ["a", "What now?", "Say 12, please.", "One, two, three, and then four?", "Why", "b c", "Why", "x" * 25]


def saved(folder, architecture):
    tiny.save_model(folder, architecture)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "architecture",
    [
        "llama",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma3", "qwen3_5")),
        *in_whole_matrix("lfm2"),
    ],
)
def test_two_ranks_equal_transformers_one_at_a_time(architecture, here, messages):
    model = saved(here / "model", architecture)
    replies = launcher.generate(model, PROMPTS, max_new_tokens=12, cpu_ranks=2)
    assert "2 copies, each on one CPU rank" in messages.text
    plain = reference.load(model)
    assert [(reply["tokens"], reply["reply"]) for reply in replies] == [greedy(plain, model, one) for one in PROMPTS]
    assert [reply["prompt"] for reply in replies] == PROMPTS


@pytest.mark.slow
def test_samples_are_the_same_on_copies_that_are_spread_and_on_one_device(here, messages):
    model = saved(here / "model", "deep")
    sampling = {"max_new_tokens": 6, "temperature": 1.5, "seed": 3}
    limit = int(0.62 * (model / "model.safetensors").stat().st_size)
    spread = launcher.generate(model, PROMPTS[:4], cpu_ranks=4, memory_limit=limit, **sampling)
    assert "2 copies, each spread over 2 CPU ranks" in messages.text
    assert launcher.generate(model, PROMPTS[3::-1], cpu_ranks=1, **sampling) == spread[::-1]


@pytest.mark.slow
def test_published_models_keep_their_stored_format_and_have_no_base(here):
    model = saved(here / "model", "qwen3-fp8")
    assert open_to_run(str(model), recipe_of(str(model), []), trust=False).spec.quantization
    (reply,) = launcher.generate(model, "a", max_new_tokens=12, cpu_ranks=1)
    assert reply["tokens"] == greedy(reference.load(model), model, "a")[0]
    with pytest.raises(BadInput, match="has no base"):
        launcher.generate(model, "a", base=True, cpu_ranks=1)


@pytest.mark.slow
def test_an_adapter_from_elsewhere_answers_on_a_base_in_4_bits(here):
    base = saved(here / "model", "stored-nf4")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    peft.get_peft_model(reference.load(base), config).save_pretrained(here / "adapter")
    (reply,) = launcher.generate(here / "adapter", "a", max_new_tokens=12, cpu_ranks=1)
    assert reply["tokens"] == greedy(reference.load(base, here / "adapter"), base, "a")[0]


def test_the_cache_is_counted(here, messages):
    def copies(new_tokens):
        launcher.generate("base", PROMPTS, max_new_tokens=new_tokens, cpu_ranks=1, memory_limit="1MiB")

    copies(new_tokens=3)
    assert 1 < int(messages.text.partition(" at a time")[0].rpartition(" ")[2]) < len(PROMPTS)
    with pytest.raises(Refusal, match=r"one reply's cache(.|\n)*--max-new-tokens"):
        copies(new_tokens=10_000)


def write_rows(file, count):
    rows = [
        {"id": str(number), "question": f"{PROMPTS[number % 8]} {number}", "note": "é,\n"} for number in range(count)
    ]
    with file.open("w", newline="", encoding="utf-8-sig") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return rows


def test_each_row_is_written_with_its_reply_and_other_settings_are_refused(here):
    rows = write_rows(here / "rows.csv", 5)
    options = {"to": "out.jsonl", "max_new_tokens": 12, "cpu_ranks": 1}
    replies = launcher.generate("base", here / "rows.csv", **options)
    plain = reference.load(here / "base")
    expected = [greedy(plain, here / "base", row["question"])[1] for row in rows]
    lines = tiny.read_jsonl(here / "out.jsonl")
    assert [{name: line[name] for name in rows[0]} for line in lines] == rows
    assert [line["reply"] for line in lines] == [reply["reply"] for reply in replies] == expected

    whole = (here / "out.jsonl").read_bytes()
    (here / "out.jsonl").write_bytes(whole[: len(whole) // 2])
    assert launcher.generate("base", here / "rows.csv", **options) == replies
    results.save_base(here / "other", num_hidden_layers=1)
    for model, changed, named in (("other", {}, "model"), ("base", {"temperature": 1}, "--temperature")):
        with pytest.raises(BadInput, match=named):
            launcher.generate(model, here / "rows.csv", **options | changed)
    (here / "base" / "chat_template.jinja").write_text(results.OWN_TEMPLATE)
    with pytest.raises(BadInput, match="chat template"):
        launcher.generate("base", here / "rows.csv", **options)
    assert (here / "out.jsonl").read_bytes() == whole


@pytest.mark.slow
def test_a_stopped_or_killed_command_resumes_on_other_ranks(here):
    write_rows(here / "rows.csv", 1500)
    words = ["generate", "base", "--file", "rows.csv", "--max-new-tokens", 12, "--temperature", 1, "--to"]
    assert command.run(*words, "whole.jsonl", "--cpu-ranks", 1).returncode == 0
    file = here / "broken.jsonl"
    file.touch()

    for number, ranks in ((signal.SIGINT, 2), (signal.SIGKILL, 1)):
        size = file.stat().st_size
        job = command.start(*words, file, "--cpu-ranks", ranks, "--memory-limit", "4MiB")
        command.wait_until(lambda: file.stat().st_size > size or job.poll() is not None, pause=0.01)  # noqa: B023
        ranks = command.ranks_of(job)
        job.send_signal(number)
        said = job.communicate()[1]
        assert 0 < file.read_bytes().count(b"\n") < 1500, said
        assert number == signal.SIGKILL or (job.returncode == 75 and "of 1,500 replies. Run the same" in said), said
        assert all(map(command.is_gone, ranks))

    finished = command.run(*words, file, "--cpu-ranks", 2, "--json")
    assert "already has" in finished.stderr
    assert len(json.loads(finished.stdout)["replies"]) == 1500
    assert file.read_bytes() == (here / "whole.jsonl").read_bytes()


def test_a_prompt_that_is_too_long_is_named_by_its_row(here):
    tiny.write_jsonl(here / "rows.jsonl", [{"prompt": "a"}, {"prompt": "b" * 300}])
    with pytest.raises(BadInput, match=r"rows\.jsonl, line 2: a prompt has 3\d\d tokens"):
        launcher.generate("base", here / "rows.jsonl", to="out.jsonl", cpu_ranks=1)
    assert not (here / "out.jsonl").exists()
