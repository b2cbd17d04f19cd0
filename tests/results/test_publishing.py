"""`export --push` and `export --gguf`."""

import json
import shlex
import shutil
import sys

import pytest
import torch

import launcher
from launcher import BadInput, RunFailed
from tests.support import command, reference
from tests.support.cases import slow_cases
from tests.support.hub import stand_in_hub
from tests.support.outcomes import Case
from tests.support.resuming import FIXTURES

IDS = torch.arange(3, 20)[None]


@slow_cases(Case(2, "strategy=fsdp output.save_every=1", method="lora", has_tokenizer=True))
def test_a_push_is_private_holds_no_local_path_and_replaces_a_model_only_on_request(outcome, tmp_path):
    assert len(outcome.metrics) == 3
    (outcome.model / "train.sh").write_text(f"cd {outcome.model}")
    with stand_in_hub() as hub:

        def export(*words, **variables):
            # In another process, since the hub's library reads its address as it is imported.
            return command.run("export", outcome.run, *words, env=hub.environment | variables)

        pushed = export("--push", "tuned", "--json")
        assert pushed.returncode == 0, pushed.stderr
        assert json.loads(pushed.stdout)["url"] == f"{hub.url}/me/tuned"
        repository = hub.repositories["me/tuned"]
        files, local = repository["files"], str(outcome.run.parent.parent).encode()
        assert repository["private"] and "train.sh" not in files and "tokenizer.json" in files
        assert files["adapter_model.safetensors"] == (outcome.run / "model/adapter_model.safetensors").read_bytes()
        assert not [name for name in files if local in files[name]]
        assert b"path: data.jsonl" in files["README.md"]

        repository["private"], files["notes.txt"] = False, b"Ours."
        refused = export("--push", "me/tuned", "--merge", "--to", tmp_path / "kept")
        assert (refused.returncode, "add --public" in refused.stderr, (tmp_path / "kept").exists()) == (2, True, False)
        refused = export("--push", "me/tuned", "--merge", "--public")
        assert (refused.returncode, "add --replace" in refused.stderr) == (2, True)
        files["tokenizer.model"], card = b"Of another model.", files["README.md"]
        assert export("--push", "me/tuned", "--merge", "--public", "--replace").returncode == 0
        assert "tokenizer.model" not in files and files["README.md"] != card
        files["README.md"] = card = b"Read me first.\n" + files["README.md"]
        assert export("--push", "me/tuned", "--merge", "--public", "--replace").returncode == 0
        assert files["README.md"] == card
        denied = export("--push", "me/other", HF_TOKEN="hf_wrong")
        assert (denied.returncode, list(hub.repositories)) == (2, ["me/tuned"]) and "Traceback" not in denied.stderr
    assert "notes.txt" in files and not [name for name in files if name.startswith("adapter") or local in files[name]]
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    torch.testing.assert_close(reference.load(tmp_path)(IDS).logits, outcome.result()(IDS).logits, atol=1e-4, rtol=0)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "fixture") / "run"


def test_without_llama_cpp_nothing_is_written_and_two_commands_are_given(run, tmp_path):
    folder = tmp_path / "it's tuned"
    with pytest.raises(BadInput, match="neither on PATH") as error:
        launcher.export(run, folder, gguf="q8_0")
    assert [shlex.split(line) for line in str(error.value).splitlines()[1:]] == [
        ["python", "convert_hf_to_gguf.py", "DIR", "--outfile", "DIR/model-bf16.gguf", "--outtype", "bf16"],
        ["llama-quantize", "DIR/model-bf16.gguf", "DIR/model-q4_k_m.gguf", "q4_k_m"],
    ]
    assert not folder.exists()


# They take the arguments of llama.cpp's programs, and write those down.
CONVERTER = """
import argparse, pathlib
parser = argparse.ArgumentParser()
parser.add_argument("model", type=pathlib.Path)
parser.add_argument("--outfile", type=pathlib.Path)
parser.add_argument("--outtype", choices=["f32", "f16", "bf16", "q8_0"])
asked = parser.parse_args()
assert (asked.model / "model.safetensors").exists() and asked.outtype != "f16", "this model cannot be converted"
asked.outfile.write_text(asked.outtype)
"""
QUANTIZER = "import sys; open(sys.argv[2], 'w').write(open(sys.argv[1]).read() + ' to ' + sys.argv[3])"


def test_a_clone_of_llama_cpp_converts_and_quantizes(run, tmp_path, monkeypatch):
    clone = tmp_path / "llama.cpp"
    for folder in ("gguf-py", "build/bin"):
        (clone / folder).mkdir(parents=True)
    (clone / "convert_hf_to_gguf.py").write_text(CONVERTER)
    (clone / "build/bin/llama-quantize").write_text(f"#!{sys.executable}\n{QUANTIZER}")
    (clone / "build/bin/llama-quantize").chmod(0o755)
    monkeypatch.setenv("LLAMA_CPP", str(clone))
    for kind, written in (("q8_0", "q8_0"), ("q4_k_m", "bf16 to q4_k_m")):
        folder = launcher.export(run, tmp_path / kind, gguf=kind)
        assert {file.name: file.read_text() for file in folder.glob("*.gguf")} == {f"model-{kind}.gguf": written}
    with pytest.raises(RunFailed, match="this model cannot be converted"):
        launcher.export(run, tmp_path / "failed", gguf="f16")
    for kind, complaint in (("q6_k_m", "should be one of"), ("iq2_xs", "needs an importance matrix")):
        with pytest.raises(BadInput, match=complaint):
            launcher.export(run, tmp_path / "never", gguf=kind)
