"""Other tools' settings become recipes with the same global batch, and nothing goes unmentioned."""

import re

import pytest
from typer.testing import CliRunner

from launcher import BadInput, load_recipe
from launcher.cli.main import app
from launcher.recipe.importing.conversion import Conversion
from launcher.recipe.peers import our_key

AXOLOTL = """
base_model: org/model
load_in_4bit: true
adapter: qlora
lora_r: 32
lora_alpha: 16
lora_target_linear: true
lora_modules_to_save: [embed_tokens, lm_head]
datasets:
  - {path: org/chats, type: chat_template, field_messages: turns, split: train_sft, roles_to_train: [assistant]}
  - {path: ./more.jsonl, type: alpaca}
val_set_size: 0.05
sequence_len: 4096
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
context_parallel_size: 2
num_epochs: 3
optimizer: paged_adamw_8bit
lr_scheduler: cosine
learning_rate: 2e-4
warmup_steps: 10
special_tokens: {pad_token: <pad>}
wandb_project: tuning
wandb_entity:
neftune_noise_alpha: 5
flash_attention: true
hf_token: hf_hidden
"""
FOUNDRY = """
variables: {length: 4096}
max_seq_len: ${variables.length}
model:
  name: hf_causal_lm
  pretrained: true
  pretrained_model_name_or_path: org/model
  peft_config: {r: 64, peft_type: LORA, lora_alpha: 128, target_modules: [Wqkv]}
train_loader:
  name: finetuning
  dataset: {hf_name: org/pairs, split: train, max_seq_len: '${max_seq_len}', packing_ratio: auto}
  num_workers: 8
eval_loader:
  dataset: {hf_name: org/pairs, split: test}
optimizer: {name: decoupled_lionw, lr: 1.0e-4, betas: [0.9, 0.95], weight_decay: 1.0e-6}
scheduler: {name: linear_decay_with_warmup, t_warmup: 0.02dur, alpha_f: 0.1}
max_duration: 2ep
eval_interval: 100tok
global_train_batch_size: 48
fsdp_config: {sharding_strategy: FULL_SHARD}
"""
FASTCHAT = """#!/bin/bash
# It's what we ran.
RATE=2e-5
export NODES=2
torchrun --nnodes $NODES --nproc_per_node=4 --master_port=20001 fastchat/train/train_mem.py \\
    --model_name_or_path org/model --data_path data/chats.json --bf16 True \\
    --per_device_train_batch_size 2 --gradient_accumulation_steps 16 --learning_rate ${RATE} \\
    --warmup_ratio 0.04 --lr_scheduler_type "cosine" --fsdp "full_shard auto_wrap" --output_dir $OUT \\
    --save_strategy steps --save_steps 1200 --model_max_length 2048 --lazy_preprocess True 2>&1 | tee log
"""


def comment_groups(recipe_text):
    """Give the lines under each heading of a recipe's opening comment."""
    groups = {}
    for line in recipe_text.splitlines():
        if line.startswith("#   "):
            groups[list(groups)[-1]].append(line[4:])
        elif line.startswith("# "):
            groups[line[2:]] = []
    return groups


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, file=None, text=None):
        if file:
            (tmp_path / file).write_text(text)
        result = CliRunner().invoke(app, ["recipes", "import", *filter(None, [file]), *words], catch_exceptions=False)
        if result.exit_code:
            return result.exit_code, result.stderr
        (tmp_path / "made.yaml").write_text(result.stdout)
        groups = comment_groups(result.stdout)
        lost = [line for heading, lines in groups.items() if heading.startswith("Not carried") for line in lines]
        return load_recipe("made.yaml"), dict(line.split(": ", 1) for line in lost)

    return run


def test_axolotl(convert, tmp_path):
    code, said = convert(file="a.yml", text=AXOLOTL)
    assert (code, "--gpu-count N" in said) == (2, True)
    recipe, lost = convert("a.yml", "--gpu-count", "8")
    assert (recipe.train.batch_size, recipe.train.epochs, recipe.train.seed) == (2 * 4 * 8 // 2, 3, 42)
    assert (recipe.method.name, recipe.method.rank, recipe.method.embeddings) == ("qlora", 32, True)
    assert (recipe.optimizer.name, recipe.learning_rate, recipe.optimizer.warmup) == ("adamw8bit", 2e-4, 10)
    assert (recipe.data.max_length, recipe.data.packing, recipe.data.eval_fraction) == (4096, True, 0.05)
    hub, local = recipe.data.sources(recipe.data.path)
    assert (hub.path, hub.split, hub.columns) == ("org/chats", "train_sft", {"messages": "turns"})
    assert (local.path, local.format) == (str(tmp_path / "more.jsonl"), "alpaca")
    assert (recipe.model.special_tokens, recipe.output.trackers) == ({"pad_token": "<pad>"}, ["wandb"])
    assert lost == {
        "wandb_project": "'tuning'",
        "neftune_noise_alpha": "5 (no noise is added to the embeddings)",
        "flash_attention": "True (the planner decides)",
        "hf_token": "(hidden)",
    }


@pytest.mark.parametrize(("named", "is_carried"), [("gate_up_proj, mlp.experts.down_proj", True), ("down_proj", False)])
def test_an_adapter_on_both_matrices_of_the_experts_is_carried_over(convert, named, is_carried):
    text = re.sub(r"lora_dropout: .*", "", AXOLOTL) + f"lora_target_parameters: [mlp.experts.{named}]\n"
    recipe, lost = convert("--gpu-count", "2", file="a.yml", text=text)
    assert (recipe.method.experts, "lora_target_parameters" not in lost) == (is_carried, is_carried)


def test_axolotls_tokens_are_words_beside_its_special_ones(convert):
    text = AXOLOTL.replace("{pad_token: <pad>}", "{additional_special_tokens: [<end>]}\ntokens: [<think>]")
    recipe, _ = convert("--gpu-count", "2", file="a.yml", text=text)
    assert recipe.model.special_tokens == {"added_tokens": ["<think>"], "additional_special_tokens": ["<end>"]}


@pytest.mark.parametrize(
    ("old", "new", "listed"),
    [
        ("adapter: qlora", "adapter: lora", "load_in_4bit"),
        ("paged_adamw_8bit", "galore_adamw", "optimizer"),
        ("lr_scheduler: cosine", "lr_scheduler: linear\ncosine_min_lr_ratio: 0.1", "cosine_min_lr_ratio"),
        ("lora_r: 32", "lora_target_modules: [q_proj, lm_head]", "lora_target_modules"),
    ],
)
def test_what_axolotl_means_otherwise_is_listed(convert, old, new, listed):
    recipe, lost = convert("--gpu-count", "2", file="a.yml", text=AXOLOTL.replace(old, new))
    assert listed in lost
    assert (recipe.method.name, recipe.optimizer.min_lr) == ("lora" if listed == "load_in_4bit" else "qlora", 0)


def test_foundrys_defaults_are_its_own(convert, tmp_path):
    text = FOUNDRY.replace("decoupled_lionw", "decoupled_adamw").replace(", target_modules: [Wqkv]", "")
    text = text.replace(", betas: [0.9, 0.95], weight_decay: 1.0e-6", "").replace("2ep", "3").replace("auto", "1.0")
    recipe, _ = convert(file="f.yaml", text=text)
    assert (recipe.optimizer.betas, recipe.optimizer.weight_decay * 1e-4) == ((0.9, 0.95), pytest.approx(1e-5))
    assert (recipe.train.seed, recipe.train.epochs, recipe.data.train_on, recipe.data.packing) == (17, 3, "last", False)
    assert "PEFT chose some" in (tmp_path / "made.yaml").read_text()


def test_autotrain_quantizes_an_adapters_base_and_cuts_at_1024_unless_told(convert):
    words = ["--gpu-count", "1", "--", "autotrain", "llm", "--model", "a/b", "--peft"]
    usual, told = convert(*words)[0], convert(*words, "--quantization", "none", "--block-size", "9999")[0]
    assert [(one.method.name, one.data.max_length) for one in (usual, told)] == [("qlora", 1024), ("lora", 2048)]


def test_foundry(convert):
    recipe, lost = convert(file="f.yaml", text=FOUNDRY)
    assert (recipe.train.batch_size, recipe.train.epochs, recipe.train.clip, recipe.data.max_length) == (
        48,
        2,
        None,
        4096,
    )
    assert (recipe.method.rank, recipe.method.alpha, recipe.method.targets) == (64, 128, ["Wqkv"])
    optimizer = recipe.optimizer
    assert (optimizer.name, optimizer.schedule, optimizer.warmup, optimizer.min_lr) == ("lion", "linear", 0.02, 1e-5)
    assert optimizer.weight_decay * optimizer.lr == pytest.approx(1e-6)
    assert recipe.data.sources(recipe.data.eval_path)[0].split == "test"
    assert set(lost) == {"train_loader.num_workers", "eval_interval", "fsdp_config.sharding_strategy"}


def test_a_fastchat_script(convert):
    recipe, lost = convert(file="run.sh", text=FASTCHAT)
    assert (recipe.train.batch_size, recipe.train.epochs, recipe.learning_rate) == (2 * 16 * 8, 3, 2e-5)
    assert (recipe.method.name, recipe.data.packing, recipe.output.save_every) == ("full", False, 1200)
    assert set(lost) == {"bf16", "fsdp", "lazy_preprocess", "output_dir"}


@pytest.mark.parametrize(
    ("command", "method", "batch"),
    [
        (
            "cd FastChat && torchrun --nproc_per_node 2 -m fastchat.train.train_lora --model_name_or_path a/b",
            "lora",
            16,
        ),
        ("python tune.py --model_name_or_path a/b --use_lora False --lora_r 16", "full", 32),
        ("python tune.py --base_model a/b --batch_size 128 --micro_batch_size 4 --lora_r 8", "lora", 128),
        ('ARGS="--model a/b --per_device_train_batch_size 3"\npython tune.py $ARGS --save_total_limit 0', "full", 12),
    ],
)
def test_other_ways_to_write_a_command(convert, command, method, batch):
    recipe, _ = convert("--gpu-count", "4", file="run.sh", text=command)
    assert (recipe.model.name, recipe.method.name, recipe.train.batch_size) == ("a/b", method, batch)


def test_data_is_named_as_each_tool_means_it(convert):
    text = AXOLOTL.replace("val_set_size: 0.05", "test_datasets: [{path: org/held}]\nmax_grad_norm: 0")
    recipe, _ = convert("--gpu-count", "2", file="a.yml", text=text)
    assert (recipe.data.sources(recipe.data.eval_path)[0].split, recipe.train.clip) == ("test", None)
    files = "hf_name: json, hf_kwargs: {data_files: ['/d/${variables.length}.jsonl', /d/b.jsonl]}, split: train"
    recipe, _ = convert(file="f.yaml", text=FOUNDRY.replace("hf_name: org/pairs, split: train", files))
    assert [source.path for source in recipe.data.path] == ["/d/4096.jsonl", "/d/b.jsonl"]
    words = ["autotrain", "llm", "--model", "a/b", "--text-column", "turns", "--chat-template", "tokenizer"]
    assert convert("--gpu-count", "1", "--", *words)[0].data.columns == {"messages": "turns"}


def test_qlora_py_has_its_own_defaults_and_one_copy_of_the_model(convert):
    recipe, lost = convert(
        "--", *["python", "qlora.py", "--model_name_or_path", "org/model", "--dataset", "oasst1", "--do_mmlu_eval"]
    )
    assert (recipe.train.batch_size, recipe.train.steps, recipe.train.clip) == (16, 10000, 0.3)
    assert (recipe.method.name, recipe.method.rank, recipe.data.max_length, recipe.optimizer.warmup) == (
        "qlora",
        64,
        1280,
        0,
    )
    assert (recipe.data.path, list(lost)) == ("timdettmers/openassistant-guanaco", ["do_mmlu_eval"])


def test_autotrain(convert):
    words = "autotrain llm --train --model org/model --data-path data/ --lr 2e-4 --batch-size 12 --use-peft --use-int4"
    recipe, lost = convert("--gpu-count", "2", "--", *words.split(), "--token", "hf_hidden", "--block-size=1024")
    assert (recipe.train.batch_size, recipe.method.name, recipe.method.rank) == (12 * 4 * 2, "qlora", 16)
    assert (recipe.optimizer.schedule, recipe.optimizer.warmup, recipe.data.max_length) == ("linear", 0.1, 1024)
    assert lost == {"token": "(hidden)"}


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("a.yml", AXOLOTL + "rl: gdpo", "other than plain GRPO (rl is gdpo)"),
        ("a.yml", AXOLOTL.replace("lora_r: 32", "lora_r: many"), "lora_r is 'many'"),
        ("a.yml", AXOLOTL.replace("4096", "-1"), "sequence_len of Axolotl"),
        ("a.yml", AXOLOTL.replace("qlora", "ia3"), "only lora and qlora"),
        ("a.yml", "model: x", "neither Axolotl's"),
        ("a.yml", "{task: llm-sft, base_model: a/b, params: {peft: true}}", "AutoTrain's YAML is not read"),
        ("a.sh", "echo hello", "no command with flags"),
        ("a.sh", FASTCHAT.replace("size 2", "size $ROWS"), "which the script does not set"),
    ],
    ids=range(8),
)
def test_what_cannot_be_converted_is_named(convert, file, text, complaint):
    code, said = convert("--gpu-count", "2", file=file, text=text)
    assert (code, complaint in said) == (2, True), said


def objective(recipe):
    return recipe.objective.model_dump(exclude_unset=True)


DPO = {"name": "dpo", "beta": 0.1, "loss": "sigmoid", "label_smoothing": 0, "sft_weight": 0, "reference": None}


@pytest.mark.parametrize(
    ("lines", "expected", "listed"),
    [
        ("rl: dpo\nrl_beta: 0.3\nlora_dropout: 0.05", DPO | {"beta": 0.3}, "lora_dropout"),
        ("rl: ipo\ndpo_label_smoothing: 0.1", DPO | {"loss": "ipo"}, "dpo_label_smoothing"),
        (
            "rl: dpo\ndpo_loss_type: [hinge, sft]\ndpo_loss_weights: [1, 0.2]",
            DPO | {"loss": "hinge", "sft_weight": 0.2},
            None,
        ),
        ("rl: simpo\nsimpo_gamma: 1", {"name": "simpo", "beta": 0.1, "margin": 1}, "cpo_alpha"),
        ("rl: orpo\norpo_alpha: 0.2", {"name": "orpo", "beta": 0.2}, None),
    ],
)
def test_axolotls_preference_settings(convert, lines, expected, listed):
    text = AXOLOTL.replace("type: chat_template,", "type: chat_template.default, field_chosen: good,") + lines
    recipe, lost = convert("--gpu-count", "2", file="a.yml", text=text)
    assert (objective(recipe), recipe.data.packing, recipe.method.dropout) == (expected, False, 0)
    assert recipe.data.path[0].columns == {"prompt": "turns", "chosen": "good"}
    assert lost.keys() & {"lora_dropout", "dpo_label_smoothing", "cpo_alpha"} == {listed} - {None}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("trl dpo --beta 0.2 --loss_type sigmoid sft --loss_weights 1 0.5", DPO | {"beta": 0.2, "sft_weight": 0.5}),
        ("trl dpo --loss_type ipo --config more.yaml", DPO | {"beta": 0.4, "loss": "ipo"}),
        ("accelerate launch examples/scripts/orpo.py", {"name": "orpo", "beta": 0.1}),
        ("python cpo.py --loss_type simpo --cpo_alpha 0 --beta 2.5", {"name": "simpo", "beta": 2.5, "margin": 0.5}),
        ("trl sft", {"name": "sft"}),
    ],
)
def test_trls_commands(convert, tmp_path, command, expected):
    (tmp_path / "more.yaml").write_text("beta: 0.4\nloss_type: [hinge]")
    words = [*command.split(), "--model_name_or_path", "a/b", "--dataset_name", "a/pairs", "--use_peft"]
    recipe, _ = convert("--gpu-count", "2", "--", *words)
    assert (objective(recipe), recipe.data.max_length, recipe.train.batch_size) == (expected, 1024, 16)
    assert (recipe.learning_rate, recipe.method.rank) == (2e-5 if command == "trl sft" else 1e-6, 16)


@pytest.mark.parametrize("command", ["python bco.py", "trl dpo --loss_type apo_zero", "python cpo.py"])
def test_other_kinds_of_preference_training_are_refused(convert, command):
    code, said = convert("--gpu-count", "2", "--", *command.split(), "--model_name_or_path", "a/b")
    assert (code, "SimPO, ORPO, KTO" in said) == (2, True)


LLAMA_FACTORY = """
model_name_or_path: org/model
stage: dpo
do_train: true
finetuning_type: lora
lora_rank: 4
dataset: mine, elsewhere
template: qwen3
max_samples: 100
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 5.0e-6
warmup_ratio: 0.1
val_size: 0.1
"""


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("pref_ftx: 0.3\ndpo_label_smoothing: 0.1", DPO | {"sft_weight": 0.3, "label_smoothing": 0.1}),
        ("adapter_name_or_path: org/adapter", DPO | {"reference": "org/model"}),
        ("pref_loss: simpo\npref_beta: 2", {"name": "simpo", "beta": 2, "margin": 0.5}),
        ("pref_loss: orpo", {"name": "orpo", "beta": 0.1}),
    ],
)
def test_llama_factory(convert, tmp_path, lines, expected):
    (tmp_path / "data").mkdir()
    entry = '{"file_name": "p.json", "ranking": true, "columns": {"messages": "turns", "chosen": "a", "rejected": "b"}}'
    (tmp_path / "data" / "dataset_info.json").write_text(f'{{"mine": {entry}}}')
    recipe, lost = convert("--gpu-count", "4", file="f.yaml", text=LLAMA_FACTORY + lines)
    assert (objective(recipe), set(lost)) == (expected, {"dataset", "template"})
    assert (recipe.train.batch_size, recipe.train.epochs, recipe.method.alpha, recipe.optimizer.schedule) == (
        32,
        3,
        8,
        "linear",
    )
    (source,) = recipe.data.path
    assert (source.path, source.limit, recipe.data.eval_fraction) == (str(tmp_path / "data" / "p.json"), 100, 0.1)
    assert source.columns == {"prompt": "turns", "chosen": "a", "rejected": "b"}


def test_axolotls_template_system_prompt_variants_and_early_stopping(convert):
    more = "chat_template: chatml\ndefault_system_message: Be kind.\npeft_use_dora: true\npeft_use_rslora: true\n"
    more += "evals_per_epoch: 4\nearly_stopping_patience: 3\nload_best_model_at_end: true\n"
    recipe, lost = convert("--gpu-count", "2", file="a.yml", text=AXOLOTL + more)
    assert (recipe.data.chat_template, recipe.data.system_prompt) == ("chatml", "Be kind.")
    assert (recipe.method.dora, recipe.method.rslora, recipe.keeps_best) == (True, True, True)
    assert (recipe.train.evals_per_epoch, recipe.train.patience) == (4, 3)
    assert not {line.partition(":")[0] for line in more.splitlines()} & lost.keys()
    recipe, lost = convert("--gpu-count", "2", file="a.yml", text=f"{AXOLOTL}{more}metric_for_best_model: bleu\n")
    assert recipe.train.patience is None and "early_stopping_patience" in lost


def test_llama_factorys_mix_and_the_other_tools_variants(convert, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text('{"a": {"file_name": "a.json"}, "b": {"file_name": "b.json"}}')
    text = "model_name_or_path: org/model\ndo_train: true\ndataset: a,b\nmix_strategy: interleave_over\nval_size: 0.1\n"
    text += (
        "interleave_probs: 0.8,0.2\nuse_dora: true\ndefault_system: Be kind.\ntemplate: llama3\nearly_stopping_steps: 2"
    )
    recipe, lost = convert("--gpu-count", "1", file="l.yaml", text=text)
    assert (recipe.data.weights, recipe.method.dora, recipe.train.patience, lost) == ([0.8, 0.2], True, 2, {})
    assert (recipe.data.system_prompt, recipe.data.chat_template) == ("Be kind.", "llama3")
    words = ["--gpu-count", "1", "--", "trl", "sft", "--model_name_or_path", "a/b", "--use_peft", "--use_rslora"]
    assert convert(*words)[0].method.rslora
    assert convert(file="f.yaml", text=FOUNDRY.replace("r: 64", "r: 64, use_dora: true"))[0].method.dora


def test_whatever_name_an_importer_reads_leads_an_error_to_the_same_key(convert, monkeypatch):
    read, record = set(), Conversion.set
    monkeypatch.setattr(
        Conversion,
        "set",
        lambda made, key, value, origin="": read.add((origin, key)) or record(made, key, value, origin),
    )
    for file, text in (("a.yml", AXOLOTL), ("f.yaml", FOUNDRY), ("t.sh", FASTCHAT)):
        convert("--gpu-count", "2", file=file, text=text)
    ours = {"micro_batch_size", "rope_scaling"}  # Keys of our own by those names are suggested first.
    foreign = {(name, key) for name, key in read if name.rpartition(".")[2] not in ("", key.partition(".")[2], *ours)}
    assert len(foreign) > 30
    assert {(name, our_key(name)) for name, _ in foreign} == foreign
    with pytest.raises(BadInput, match=r"Did you mean train\.batch_size\? It counts all the sequences"):
        load_recipe(None, ["model.name=any", "gradient_accumulation_steps=4"])
