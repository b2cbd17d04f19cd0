"""What is decided, or refused, before any rank starts."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher import BadInput, Refusal, load_recipe
from launcher.hardware.catalogue import CPU_RANK
from launcher.hardware.devices import Device, Hardware, choose_precision
from launcher.model.skeleton import build_skeleton, decoder_layers
from launcher.model.weights.pretrained import PublishedWeights
from launcher.runs.checkpoints.tensor_writer import TensorWriter
from launcher.runs.folder import RunFolder
from launcher.training.job import Job
from tests.support import reference, tiny
from tests.support.in_process import prepare


@pytest.fixture
def data(tmp_path):
    return tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(*[30] * 8))


def cards(*capabilities):
    devices = [Device("cuda", index, "card", "host", 2**34, CPU_RANK, one) for index, one in enumerate(capabilities)]
    return Hardware(tuple(devices), "pcie", None, is_real=False)


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [([(7, 0)], "fp16"), ([(7, 5)], "fp16"), ([(8, 0)], "bf16"), ([(9, 0), (7, 5)], "fp16"), ([None], "fp32")],
)
def test_the_oldest_card_decides_the_precision(capabilities, expected):
    assert choose_precision("auto", cards(*capabilities)) == expected


def test_bf16_on_a_card_that_would_emulate_it_is_refused():
    with pytest.raises(Refusal, match=r"cuda:1.*train.precision=fp16"):
        choose_precision("bf16", cards((8, 6), (7, 5)))


@pytest.mark.parametrize(
    ("overrides", "code"),
    [
        ("strategy=ddp train.batch_size=2 data.packing=false", "idle-gpu"),
        ("strategy=fsdp train.batch_size=16", "idle-gpu"),  # All the data packs into one row.
        ("strategy=ring strategy.context_parallel=2", "idle-gpu"),
    ],
)
def test_a_layout_that_would_idle_a_device_is_refused(chat_model, data, overrides, code):
    with pytest.raises(Refusal) as raised:
        prepare(chat_model, data, *overrides.split(), ranks=3)
    assert raised.value.code == code


def test_auto_splits_rows_when_there_are_too_few(chat_model, data):
    assert prepare(chat_model, data, "train.batch_size=16", ranks=3).plan.layout.context == 3


def test_rows_past_a_learned_position_table_are_refused(tmp_path, data):
    with pytest.raises(Refusal, match="position table ends at 64"):
        prepare(tiny.save_model(tmp_path / "model", "bigcode"), data, "data.max_length=65")


def test_a_model_with_no_layers_to_shard_is_an_error():
    model = build_skeleton(tiny.tiny_config("llama", num_hidden_layers=0), torch.float32, False)
    with pytest.raises(Refusal, match="no list of decoder layers"):
        decoder_layers(model)


def test_a_misspelt_lora_target_is_an_error_even_beside_a_right_one(chat_model, data):
    with pytest.raises(BadInput, match=r"v_prj.*Did you mean v_proj"):
        prepare(chat_model, data, "method.targets=[q_proj,v_prj]")


def test_a_refused_job_leaves_the_disk_as_it_was(chat_model, data, tmp_path):
    damaged = shutil.copytree(chat_model, tmp_path / "model")
    (damaged / "model.safetensors").write_bytes(b"")
    users_folder = tmp_path / "mine"
    (users_folder / ".checkpoint.old").mkdir(parents=True)
    for folder in (tmp_path / "new" / "run", users_folder):
        with pytest.raises(BadInput, match="weights"):
            prepare(damaged, data, f"output.dir={folder}")
    assert not (tmp_path / "new").exists()
    assert [path.name for path in users_folder.iterdir()] == [".checkpoint.old"]


@pytest.mark.slow
def test_a_process_that_only_starts_ranks_does_not_import_transformers():
    code = "import sys, launcher.commands.evaluate, launcher.commands.train; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_damaged_weights_are_named(chat_model, data, tmp_path):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    file = folder / "model.safetensors"
    weights = load_file(chat_model / file.name)
    for changed, complaint in [
        ({key: value for key, value in weights.items() if key != "model.norm.weight"}, "lack 1 tensors"),
        (weights | {"model.norm.weight": torch.ones(3)}, r"has shape \(3,\)"),
        (weights | {"lm_head.weight": torch.ones(101, 48)}, "their weights differ"),
    ]:
        save_file(changed, file)
        with pytest.raises(BadInput, match=complaint):
            prepare(folder, data)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(BadInput, match=r"cannot read the weights in .*model\.safetensors"):
        prepare(folder, data)


def test_pickled_weights_with_old_key_names_load(tmp_path):
    model = reference.load(tiny.save_model(tmp_path, "gpt2"))
    torch.save(model.transformer.state_dict(), tmp_path / "pytorch_model.bin")
    checkpoint = PublishedWeights(build_skeleton(model.config, torch.float32, False), [tmp_path / "pytorch_model.bin"])
    for name, value in model.state_dict().items():
        assert torch.equal(checkpoint.read(name, slice(1, 9)), value[1:9])


def test_a_model_written_in_several_files_loads_with_transformers(chat_model, tmp_path):
    shutil.copy(chat_model / "config.json", tmp_path)
    expected = reference.load(chat_model, dtype=torch.bfloat16)
    writer = TensorWriter(tmp_path, "model", max_file_bytes=40_000)
    for name, parameter in expected.named_parameters():
        writer.add(name, parameter)
    writer.finish()
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    torch.testing.assert_close(reference.load(tmp_path, dtype=torch.bfloat16).state_dict(), expected.state_dict())


def test_the_automatic_folder_follows_what_decides_the_result(chat_model, data, tmp_path):
    def folder(*overrides, path=data, ranks=1):
        return prepare(chat_model, path, *overrides, ranks=ranks).folder.path

    same = [folder("train.steps=9", "strategy=ring", ranks=2), folder(path=shutil.copy(data, tmp_path / "copy.jsonl"))]
    assert same == [folder()] * 2
    other_data = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.documents(9))
    assert len({folder(), folder("optimizer.lr=0.1"), folder(path=other_data)}) == 3


def test_tasks_of_an_array_get_their_own_automatic_folders():
    recipe = load_recipe("quickstart")
    assert len({RunFolder.of(recipe, {}, task).path for task in ("0", "1", None)}) == 3


def test_new_weights_in_the_same_folder_are_another_run(data, tmp_path):
    model = tiny.save_model(tmp_path / "model", "llama")
    before = prepare(model, data).folder
    save_file({key: value * 2 for key, value in load_file(model / "model.safetensors").items()}, tmp_path / "new")
    (tmp_path / "new").replace(model / "model.safetensors")
    assert prepare(model, data).folder != before


def test_a_named_folder_is_never_overwritten_unasked(chat_model, data, tmp_path):
    named = f"output.dir={tmp_path / 'run'}"
    job = prepare(chat_model, data, named)
    with pytest.raises(BadInput, match=r"optimizer\.lr: 0\.0002 there, 0\.1 now"):
        prepare(chat_model, data, named, "optimizer.lr=0.1")
    job.folder.model.mkdir()
    job.folder.finish(job.steps)
    assert not isinstance(prepare(chat_model, data, named), Job)
    assert isinstance(prepare(chat_model, data, named, "optimizer.lr=0.1", restart=True), Job)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["settings"]["optimizer.lr"] == 0.1
    with pytest.raises(BadInput, match="files that a run would overwrite"):
        prepare(chat_model, data, f"output.dir={chat_model.parent}", restart=True)
