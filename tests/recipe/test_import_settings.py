"""What an import carries over from each tool, and how it lists the rest."""

import json
import shlex
from pathlib import Path

import pytest

from launcher import BadInput, load_recipe
from launcher.recipe.importing import import_settings
from launcher.recipe.importing.dropped import Effect
from tests.recipe.test_import import comment_groups

CHANGES, UNKNOWN, HARMLESS = (effect.value for effect in Effect)
NOTES = "Done differently here:"
AXOLOTL = "base_model: org/model\ndatasets: [{path: org/data}]\n"
LLAMA_FACTORY = "model_name_or_path: org/model\nstage: sft\ndo_train: true\n"
TRL = "trl sft --model_name_or_path org/model --dataset_name org/data"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def imported(command="job.yaml", config=""):
    """Give the recipe as it loads, and its comments by heading. `config` is written to job.yaml."""
    Path("job.yaml").write_text(config)
    text = import_settings(shlex.split(command), lambda: 4).yaml(None)
    Path("made.yaml").write_text(text)
    return load_recipe("made.yaml"), comment_groups(text)


def names(lines):
    return [line.partition(": ")[0] for line in lines]


def test_what_changes_the_model_comes_first_with_a_reason_and_what_is_off_is_left_out():
    more = "logging_steps: 5\nload_in_8bit: false\nstrange: 3\nunfrozen_parameters: [lm_head]\nqat: {group_size: 8}\n"
    _, groups = imported(config=AXOLOTL + more + "neftune_noise_alpha: 0\ngalore_rank: 8\nlora_r: 8")
    assert list(groups)[1:] == [CHANGES, UNKNOWN, NOTES, HARMLESS]
    assert groups[CHANGES] == [
        "unfrozen_parameters: ['lm_head'] (shardfit cannot freeze part of a model; method=lora trains less)",
        "qat.group_size: 8 (there is no quantization-aware training)",
    ]
    assert (names(groups[UNKNOWN]), names(groups[HARMLESS])) == (["strange"], ["lora_r", "logging_steps"])


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (LLAMA_FACTORY + "use_galore: true", "use_galore"),
        (LLAMA_FACTORY + "shift_attn: true", "shift_attn"),
        (LLAMA_FACTORY + "quantization_bit: 8", "quantization_bit"),
        (LLAMA_FACTORY + "quantization_bit: 4\ndouble_quantization: false", "double_quantization"),
        (AXOLOTL + "overrides_of_model_config: {attention_dropout: 0}", "overrides_of_model_config.attention_dropout"),
        (AXOLOTL + "plugins: [mine.Pruner, axolotl.integrations.liger.LigerPlugin]", "plugins[0]"),
        (AXOLOTL.replace("org/data", "org/data, train_on_eos: none"), "datasets[0].train_on_eos"),
        (AXOLOTL.replace("org/data", "rows.jsonl, split: 'train[:5%]'"), "datasets[0].split"),
    ],
    ids=range(8),
)
def test_settings_that_change_the_model(config, name):
    assert names(imported(config=config)[1][CHANGES]) == [name]


@pytest.mark.parametrize(
    ("mapping", "listed"),
    [("{role: from, content: value}", 0), ("{role: role, content: content}", 0), ("{role: who, content: said}", 2)],
)
def test_only_unusual_names_in_a_turn_are_listed(mapping, listed):
    config = AXOLOTL.replace("org/data", f"org/data, message_property_mappings: {mapping}, roles: {{user: [human]}}")
    assert len(imported(config=config)[1].get(CHANGES, [])) == listed


def test_secrets_are_hidden_and_text_stays_in_its_comment():
    more = 'HF_TOKEN: s3cr3t\nmlflow_tracking_uri: https://me:s3cr3t@host\njobs: [{api_key: s3cr3t}]\n"a\\nb\\a": 1'
    _, groups = imported(config=AXOLOTL + more)
    assert "s3cr3t" not in Path("made.yaml").read_text()
    assert names(groups[UNKNOWN]) == ["jobs", "a b"]


@pytest.mark.parametrize(
    ("written", "targets"),
    [
        (r"model.layers.[\d]{1,2}.mlp.(up|down)_proj", r"model.layers.[\d]{1,2}.mlp.(up|down)_proj"),
        (".*_proj$", ".*_proj$"),
        ("model.layers...mlp.up_proj", "(model.layers...mlp.up_proj)"),
        ("[q_proj,v_proj]", ["q_proj", "v_proj"]),
    ],
)
def test_a_regular_expression_of_targets_stays_one(written, targets):
    assert imported(config=f"{AXOLOTL}adapter: lora\nlora_target_modules: '{written}'")[0].method.targets == targets
    Path("run.sh").write_text(f"{TRL} --use_peft --lora_target_modules '{written}'")
    assert imported("run.sh")[0].method.targets == targets


def test_an_adapter_on_the_experts_alone_is_said_to_grow():
    more = "adapter: lora\nlora_target_parameters: [experts.gate_up_proj, experts.down_proj]"
    recipe, groups = imported(config=AXOLOTL + more)
    assert recipe.method.experts
    assert "Axolotl adapts only lora_target_parameters" in groups[CHANGES][0]
    assert "q_proj" not in Path("made.yaml").read_text()


def test_axolotls_tokens_may_have_roles():
    recipe, _ = imported(config=AXOLOTL + "tokens: {eos_token: <end>, pad_token: <pad>}")
    assert recipe.model.special_tokens == {"eos_token": "<end>", "pad_token": "<pad>"}


def test_axolotls_local_files_revisions_and_text_for_pretraining(tmp_path):
    sets = "[{path: json, data_files: [./a.jsonl]}, {path: org/data, revision: v2}]"
    recipe, _ = imported(config=f"base_model: org/model\ndatasets: {sets}")
    assert [source.path for source in recipe.data.path] == [str(tmp_path / "a.jsonl"), "org/data@v2"]
    recipe, _ = imported(config="base_model: org/model\npretraining_dataset: [{path: org/web, text_column: body}]")
    (source,) = recipe.data.path
    assert (source.path, source.format, source.columns) == ("org/web", "text", {"text": "body"})


@pytest.mark.parametrize(
    ("flags", "train_on", "is_noted"),
    [("", "replies", True), ("--assistant_only_loss", "replies", False), ("--no_completion_only_loss", "all", False)],
)
def test_trls_loss_on_prompts(flags, train_on, is_noted):
    recipe, groups = imported(f"{TRL} {flags}")
    assert (recipe.data.train_on, "every token of a conversation" in str(groups.get(NOTES))) == (train_on, is_noted)


def test_trl_evaluates_on_its_test_split_when_asked():
    for flag, split in (("", "test"), ("--dataset_test_split dev", "dev")):
        recipe, _ = imported(f"{TRL} --dataset_config en --eval_strategy steps --eval_steps 20 {flag}")
        (source,) = recipe.data.sources(recipe.data.eval_path)
        assert (source.path, source.subset, source.split, recipe.train.eval_every) == ("org/data", "en", split, 20)
    assert imported(f"{TRL} --eval_strategy no")[0].data.eval_path is None
    _, groups = imported("python tune.py --model a/b --data_path org/data --eval_strategy steps --eval_steps 20")
    assert "nothing is evaluated" in groups[HARMLESS][0]


def test_a_jinja_template_and_an_end_token_are_carried_over():
    template = "{% for turn in messages %}\n${price} {{ turn.content }}{% endfor %}"
    config = json.dumps({"chat_template": template, "max_length": None})
    recipe, _ = imported(f"{TRL} --eos_token <end> --config job.yaml", config)
    assert (recipe.data.chat_template, recipe.model.special_tokens) == (template, {"eos_token": "<end>"})
    assert "max_length" not in Path("made.yaml").read_text()


def test_a_cosine_schedule_keeps_its_floor():
    flags = (
        """--learning_rate 1e-4 --lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs '{"min_lr_rate": 0.1}'"""
    )
    recipe, groups = imported(f"{TRL} {flags}")
    assert (recipe.optimizer.schedule, recipe.optimizer.min_lr, CHANGES in groups) == ("cosine", 1e-5, False)


def test_the_handbooks_mixture_becomes_sources_and_its_weights_are_fractions_of_each():
    config = """
    model_name_or_path: org/model
    dataset_mixture:
      datasets:
        - {id: org/chats, config: en, split: sft, columns: [messages], weight: 1.0}
        - {id: org/sums, weight: 0.25}
        - {id: org/rare, weight: 0.005}
        - {id: org/unused, weight: 0}
      test_split_size: 0.1
    """
    recipe, groups = imported("accelerate launch scripts/sft.py --config job.yaml", config)
    assert [(one.path, one.subset, one.split, one.format, one.weight) for one in recipe.data.path] == [
        ("org/chats", "en", "sft", "messages", None),
        ("org/sums", None, "train[:25%]", None, None),
        ("org/rare", None, "train", None, None),
    ]
    assert (recipe.data.eval_fraction, recipe.data.max_length, recipe.train.batch_size) == (0.1, 1024, 32)
    assert names(groups[CHANGES]) == ["dataset_mixture.datasets[1].weight", "dataset_mixture.datasets[2].weight"]


def test_the_other_mixtures_of_trls_scripts():
    command = "trl dpo --model_name_or_path org/model --eval_strategy epoch --config job.yaml"
    data = imported(command, "datasets: [{path: org/a, fraction: 3}, {path: org/b, fraction: 1}]")[0].data
    assert data.weights == [0.75, 0.25]
    data = imported(command, "dataset_mixer: {org/a: 0.5}\ndataset_splits: [train_pairs, test_pairs]")[0].data
    assert (data.path[0].split, data.eval_path[0].split) == ("train_pairs[:50%]", "test_pairs")
    with pytest.raises(BadInput, match="reads only 'part' of org/a"):
        imported(command, "datasets: [{path: org/a, data_dir: part}]")


@pytest.mark.parametrize(("optimizer", "listed"), [("adamw_torch", []), ("adamw_8bit", ["optim"])])
def test_llama_factorys_pure_bf16(optimizer, listed):
    recipe, groups = imported(config=f"{LLAMA_FACTORY}pure_bf16: true\noptim: {optimizer}")
    assert (recipe.train.precision, recipe.optimizer.name) == ("bf16-pure", "adamw")
    assert names(groups.get(CHANGES, [])) == listed


def test_llama_factorys_flags_have_its_defaults_and_its_way_of_cutting_is_noted():
    recipe, groups = imported("llamafactory-cli train --model_name_or_path org/model --do_train --quantization_bit 4")
    assert (recipe.method.name, recipe.method.rank, recipe.data.max_length) == ("qlora", 8, 2048)
    assert "shortens a long prompt" in str(groups[NOTES])


def test_llama_factory_v1(tmp_path):
    Path("sets.yaml").write_text("mine: {path: ./rows.json, source: local, converter: alpaca}")
    config = "model: org/model\ntrain_dataset: sets.yaml\nmicro_batch_size: 3\ncp_size: 2\npeft_config: {name: lora}\n"
    recipe, groups = imported(config=config + "quant_config: {name: bnb, quantization_bit: 4}")
    assert (recipe.data.path[0].path, recipe.data.max_length) == (str(tmp_path / "rows.json"), 2048)
    assert (recipe.method.name, recipe.method.rank, recipe.method.alpha) == ("qlora", 8, 16)
    assert (recipe.train.batch_size, recipe.train.epochs, recipe.learning_rate) == (3 * 4 // 2, 3, 1e-4)
    assert (recipe.optimizer.schedule, recipe.optimizer.weight_decay, CHANGES in groups) == ("constant", 0.01, False)


def test_llama_factory_v1_takes_the_objective_for_pairs_from_the_command():
    Path("sets.yaml").write_text("mine: {path: org/pairs, converter: pair}")
    config = "model: org/model\ntrain_dataset: sets.yaml"
    assert imported("llamafactory-cli dpo job.yaml", config)[0].objective.name == "dpo"
    with pytest.raises(BadInput, match="do not say whether they train with DPO"):
        imported(config=config)
    with pytest.raises(BadInput, match="reward model"):
        imported("llamafactory-cli rm job.yaml", config)
