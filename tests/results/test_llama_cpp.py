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
def serving(file):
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

    options = ["--jinja", "--threads", "1", "--cache-type-k", "f32", "--cache-type-v", "f32", "--no-warmup"]
    with (log := file.with_suffix(".log")).open("w") as output:
        words = [SERVER, "--model", file, "--host", "127.0.0.1", "--port", str(port), *options]
        server = subprocess.Popen(words, stdout=output, stderr=output)
    try:
        wait_until(is_up)
        yield ask
    finally:
        server.kill()
        server.wait()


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
    with serving(folder / "model-f32.gguf") as ask:
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        assert SYSTEM in prompt and ask("apply-template", messages=asked)["prompt"] == prompt
        added = "<|im_start|><think><|im_end|>"
        assert ask("tokenize", content=added)["tokens"] == tokenizer(added)["input_ids"] == [290, 292, 291]
        (choice,) = ask("v1/chat/completions", messages=asked, temperature=0, max_tokens=20)["choices"]
    assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("two three", "stop")
