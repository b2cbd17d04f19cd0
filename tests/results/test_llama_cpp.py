"""A GGUF file in the real llama.cpp, which `scripts/setup-llama-cpp` installs."""

import io
import json
import os
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import launcher
from launcher.data.chat.template import DEFAULT_TEMPLATE
from launcher.errors import BadInput
from launcher.results.generation.decoding import Decoding
from launcher.results.generation.server import Server
from tests.support import results, tiny
from tests.support.cases import in_whole_matrix
from tests.support.command import wait_until

LLAMA_CPP = Path(os.environ.get("LLAMA_CPP") or Path(__file__).parents[2] / ".venv" / "llama.cpp")
SERVER = LLAMA_CPP / "build/bin/llama-server"
SYSTEM = 'Say "one",\nand {{ no }} more.'
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SERVER.exists() and "CI" not in os.environ, reason="needs scripts/setup-llama-cpp"),
]


def save_sentencepiece_base(folder):
    """A tiny Llama with a tokenizer in Llama 2's layout."""
    import sentencepiece

    model, texts = io.BytesIO(), [turn["content"] for row in results.CHATS for turn in row["messages"]]
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 290, "normalization_rule_name": "identity"}
    options |= {"remove_extra_whitespaces": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts * 9), model_writer=model, **options)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}
    tiny.save_model(folder, "llama", **sizes, vocab_size=290, max_position_embeddings=512)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"add_bos_token": False, "legacy": True}))


@contextmanager
def serving(file, *more_options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(path, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode() if body else None)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as answer:
            return json.load(answer)

    def is_up():
        assert server.poll() is None, log.read_text()[-3000:]
        with suppress(OSError):
            return ask("health")

    ask.url = f"http://127.0.0.1:{port}"
    options = ["--jinja", "--threads", "1", "--cache-type-k", "f32", "--cache-type-v", "f32", "--no-warmup"]
    with (log := file.with_suffix(".log")).open("w") as output:
        words = [SERVER, "--model", file, "--host", "127.0.0.1", "--port", str(port), *options, *more_options]
        server = subprocess.Popen(words, stdout=output, stderr=output)
    try:
        wait_until(is_up)
        yield ask
    finally:
        server.kill()
        server.wait()


def prompt_for(tokenizer):
    return tokenizer.apply_chat_template([{"role": "user", "content": "c"}], add_generation_prompt=True, tokenize=False)


def check_replies_through_server(server, run, rendered):
    """`--server` gives the replies that the run gives here, and samples as it is told to."""

    def replies(prompts, *decoding, **options):
        return [reply for _, reply in sorted(server.replies(prompts, Decoding(*decoding), **options))]

    questions = [row["messages"][0]["content"] for row in results.CHATS]
    here = [(reply["reply"].strip(), reply["is_cut"]) for reply in launcher.generate(run, questions, max_new_tokens=20)]
    assert [(reply.text.strip(), reply.is_cut) for reply in replies(questions, 20)] == here
    assert replies([rendered], 20, is_raw=True)[0].text.strip() == "two three"
    assert replies(["c"], 1)[0].is_cut
    sampled = replies([rendered] * 8, 3, 5.0, is_raw=True, samples=range(8))
    assert len({reply.text for reply in sampled}) > 4
    assert replies([rendered], 3, 5.0, is_raw=True, samples=[5]) == [sampled[5]]
    with pytest.raises(BadInput, match=r"400: .*context"):
        replies(["one two " * 2000])


@pytest.mark.parametrize("template", ["chatml", *in_whole_matrix(None)])
def test_the_server_gives_generates_reply_and_transformers_tokens(here, monkeypatch, template):
    monkeypatch.setenv("LLAMA_CPP", str(LLAMA_CPP))
    save_sentencepiece_base(here / "pieces")
    overrides = ["model.name=pieces", f"data.system_prompt={SYSTEM}", "data.train_on=replies", "train.steps=60"]
    overrides += ["data.eval_path=null", results.CHATML_TOKENS, "model.special_tokens.added_tokens=['<think>']"]
    run = results.train(*overrides, f"data.chat_template={template or 'null'}")
    folder = launcher.export(run, "tuned", gguf="f32")
    tokenizer, asked = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "c"}]
    assert template or tokenizer.chat_template.endswith(DEFAULT_TEMPLATE)
    (reply,) = launcher.generate(run, "c")
    assert reply["reply"].strip() == "two three" and not reply["is_cut"]
    # Left to these defaults, every sample would be the same, and greedy replies would avoid the prompt's tokens.
    defaults = ["--top-k", "1", "--min-p", "0.9", "--typical", "0.1", "--repeat-penalty", "50"]
    defaults += ["--grammar", "root ::= [ -~]*"]  # llama-server fails on a sample that is not valid UTF-8.
    with serving(folder / "model-f32.gguf", *defaults) as ask:
        check_replies_through_server(Server(ask.url, "any name"), run, prompt_for(tokenizer))
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        assert SYSTEM in prompt and ask("apply-template", messages=asked)["prompt"] == prompt
        added = "<|im_start|><think><|im_end|>"
        assert ask("tokenize", content=added)["tokens"] == tokenizer(added)["input_ids"] == [290, 292, 291]
        (choice,) = ask("v1/chat/completions", messages=asked, temperature=0, max_tokens=20, repeat_penalty=1)[
            "choices"
        ]
    assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("two three", "stop")
