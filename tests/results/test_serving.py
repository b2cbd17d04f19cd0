"""A result stops where it was trained to, and has the files that converters and servers read."""

import json
import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import launcher
from launcher.model.result_record import read_result_record
from launcher.results.exporting.adapter_notes import adapter_notes
from launcher.results.exporting.serving import Serving
from tests.support import command, tiny
from tests.support.in_process import prepare
from tests.support.resuming import FIXTURES
from tests.support.tokenizer import TEMPLATE, chat, make_tokenizer

END, RESERVED = 101, 102
CLOSING = TEMPLATE.replace("{{ eos_token }}", "<|end|>")
CARRIED = ("tokenizer.model", "modeling_own.py", "preprocessor_config.json", "LICENSE", "vocab.tiktoken")
NOT_CARRIED = ("consolidated.00.pth", "hf_quant_config.json", "trainer_state.json", ".env", "data.jsonl")


@pytest.fixture
def base(tmp_path):
    """A base model with a closing token that it never learnt, and that it does not stop at."""
    folder = tiny.save_model(tmp_path / "base", "llama", vocab_size=103, tie_word_embeddings=False)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][END] = weights["lm_head.weight"][RESERVED] * 1.001
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = make_tokenizer(CLOSING)
    tokenizer.add_tokens(["<|end|>", "<|reserved|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    GenerationConfig(eos_token_id=[2, 7], do_sample=True, temperature=0.5).save_pretrained(folder)
    for name in (*CARRIED, *NOT_CARRIED):
        (folder / name).write_text(json.dumps({"of": name}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "an older one"}))
    return folder


@pytest.fixture
def data(tmp_path):
    return tiny.write_jsonl(tmp_path / "chat.jsonl", [chat("a", "one"), chat("b", "two")])


def serving_of(job):
    return Serving.of(job.spec, job.recipe.data, job.corpus.has_conversations)


def test_stop_tokens_are_extended_by_the_templates_and_by_a_new_end_token(base, data):
    assert serving_of(prepare(base, data, "method=full")).stops == [2, 7, END]
    assert serving_of(prepare(base, data, "model.special_tokens.eos_token=<|reserved|>")).stops == [2, 7, RESERVED, END]
    text = tiny.write_jsonl(data, [{"text": "no turns"}])
    assert serving_of(prepare(base, text, "method=full")).stops == [2, 7]


def test_a_token_never_learnt_gets_the_embeddings_trained_or_a_warning(base, data, messages):
    assert not prepare(base, data, f"data.chat_template={TEMPLATE}").spec.trains_embeddings
    assert "never learnt" not in messages.text
    frozen = prepare(base, data, "method.embeddings=false")
    assert not frozen.spec.trains_embeddings
    assert "<|end|>, which this model never learnt" in messages.text and "method.embeddings=true" in messages.text
    job = prepare(base, data)
    assert job.plan.trainable_parameters == frozen.plan.trainable_parameters + 2 * 103 * 48
    planned = launcher.plan(None, [f"model.name={base}", f"data.path={data}"], cpu_ranks=1)
    assert planned.trainable_parameters == job.plan.trainable_parameters


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("method.embeddings=true", "merge it first"),
        ("model.special_tokens.pad_token=<new>", "merge it first"),
        ("model.rope_scaling={rope_type:llama3,factor:16}", "other rotary settings"),
        ("method=qlora", "trained on its base in 4 bits"),
        ("data.system_prompt=Be brief.", "--chat-template run/model/chat_template.jinja"),
        ("method.rank=20", "--max-lora-rank 32"),
        ("method.rank=8", f"stop_token_ids=[2, 7, {END}]"),
    ],
)
def test_what_vllm_cannot_take_as_it_is_gets_said(base, data, overrides, expected):
    job = prepare(base, data, "method.embeddings=false", overrides)
    assert expected in notes_of(job)[0]


def notes_of(job):
    return adapter_notes(job.spec, read_result_record(job.folder.start.result), "run/model")


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("mixtral", "another name"),
        ("qwen-moe", "only for some families"),
        ("dbrx", "after 0.34"),
        ("gpt2", "no adapter"),
    ],
)
def test_families_whose_adapters_vllm_would_miss_are_to_be_merged(tmp_path, architecture, expected):
    model, data = (
        tiny.save_model(tmp_path / "model", architecture),
        tiny.write_jsonl(tmp_path / "a.jsonl", tiny.documents(9)),
    )
    assert (
        expected in notes_of(prepare(model, data, "data.max_length=9", f"method.experts={architecture != 'gpt2'}"))[0]
    )


def test_an_added_word_survives_decoding_without_special_tokens(base, data):
    tokenizer = serving_of(prepare(base, data, "model.special_tokens.added_tokens=['<think>']")).tokenizer
    ids = tokenizer("<think><|end|>", add_special_tokens=False)["input_ids"]
    assert (ids, tokenizer.decode(ids, skip_special_tokens=True)) == ([103, END], "<think>")


@pytest.mark.slow
def test_a_run_resumes_with_its_embeddings_and_its_results_have_the_base_models_files(base, data, tmp_path):
    words = [f"model.name={base}", f"data.path={data}", f"output.dir={tmp_path / 'run'}", "--cpu-ranks", 1]
    for steps in (1, 2):
        finished = command.run("train", *words, f"train.steps={steps}")
        assert finished.returncode == 0, finished.stderr
    assert "Resuming after step 1" in finished.stderr and "merge it first" in finished.stderr
    merged = launcher.export(tmp_path / "run", tmp_path / "merged", merge=True)
    for folder in (tmp_path / "run" / "model", merged):
        generation = GenerationConfig.from_pretrained(folder)
        assert (generation.eos_token_id, generation.temperature) == ([2, 7, END], 0.5)
        assert all((folder / name).read_bytes() == (base / name).read_bytes() for name in CARRIED)
        assert not any((folder / name).exists() for name in NOT_CARRIED)
        assert json.loads((folder / "chat_template.json").read_text()) == {"chat_template": "an older one"}
    heads = [load_file(folder / "model.safetensors")["lm_head.weight"] for folder in (base, merged)]
    assert not torch.equal(heads[0][END], heads[1][END])
    assert not (tmp_path / "run" / "model" / "config.json").exists()


@pytest.mark.slow
@pytest.mark.whole_matrix
def test_a_published_base_model_tuned_on_chat_ends_its_reply(tmp_path):
    name, inputs = "HuggingFaceTB/SmolLM2-135M", FIXTURES / "faults" / "base-model-on-chat"
    try:
        hf_hub_download(name, "config.json")
    except OSError:
        pytest.skip("needs the hub")
    words = [
        f"model.name={name}",
        f"data.path={inputs / 'chats.jsonl'}",
        f"data.chat_template={inputs / 'chatml.jinja'}",
    ]
    words += ["data.max_length=256", "train.steps=12", "optimizer.lr=1e-3", f"output.dir={tmp_path / 'run'}"]
    finished = command.run("train", *words, "--cpu-ranks", 1)
    assert finished.returncode == 0, finished.stderr
    merged = launcher.export(tmp_path / "run", tmp_path / "tuned", merge=True)
    tokenizer = AutoTokenizer.from_pretrained(merged)
    asked = tokenizer.apply_chat_template(
        chat("What colour is snow?")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(merged, dtype=torch.float32)
    reply = model.generate(**asked, max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(reply[0, asked["input_ids"].shape[1] :]) == "It is white.<|im_end|>"
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "model", dtype=torch.float32)
    assert adapted(reply[:, :-1]).logits[0, -1].softmax(-1)[reply[0, -1]] > 0.9
    assert (merged / "merges.txt").exists()
    shutil.rmtree(tmp_path)  # Two gigabytes.
