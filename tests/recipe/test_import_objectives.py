"""Importing KTO, distillation and GRPO: what is carried over, with which defaults, and what is listed as a change."""

import dataclasses
import json
import shlex
from pathlib import Path

import pytest

from launcher import BadInput, load_recipe
from launcher.recipe.importing import import_settings
from tests.recipe.test_import_settings import AXOLOTL, CHANGES, HARMLESS, NOTES, UNKNOWN, imported, names

FLAGS = "--model_name_or_path org/model --dataset_name org/data"
GRPO = f"trl grpo {FLAGS} --reward_funcs rewards.score"
TEACHER = f"{FLAGS} --teacher_model_name_or_path org/large"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kto_of(recipe):
    objective = recipe.objective
    return objective.name, objective.beta, objective.desirable_weight, objective.undesirable_weight


def test_kto_from_trl():
    recipe, groups = imported(f"trl kto {FLAGS} --undesirable_weight 1.5 --use_peft")
    assert kto_of(recipe) == ("kto", 0.1, 1, 1.5)
    assert (recipe.optimizer.lr, recipe.train.batch_size, recipe.data.max_length) == (1e-6, 32, 1024)
    assert (recipe.method.dropout, recipe.data.packing) == (0, False)
    assert any("baseline" in note for note in groups[NOTES])
    assert not groups.keys() & {CHANGES, UNKNOWN}


def test_kto_from_axolotl():
    fields = "{field_prompt: ask, field_completion: said, field_label: liked, completion_format: '{completion}!'}"
    config = "base_model: org/model\nrl: kto\nrl_beta: 0.5\nkto_desirable_weight: 0.2\n"
    recipe, groups = imported(config=config + f"datasets: [{{path: org/data, type: {fields}}}]")
    assert kto_of(recipe) == ("kto", 0.5, 0.2, 1)
    (source,) = recipe.data.sources(recipe.data.path)
    assert source.columns == {"prompt": "ask", "completion": "said", "label": "liked"}
    assert names(groups[CHANGES]) == ["datasets[0].type"]


def test_kto_from_llama_factory():
    Path("data").mkdir()
    described = {"votes": {"hf_hub_url": "org/votes", "columns": {"messages": "turns", "kto_tag": "liked"}}}
    Path("data/dataset_info.json").write_text(json.dumps(described))
    config = "model_name_or_path: org/model\nstage: kto\ndo_train: true\ndataset: votes\nref_model: org/first\n"
    recipe, groups = imported(config=config + "kto_rejected_weight: 2\npref_beta: 0.3\npref_ftx: 0.1")
    assert (*kto_of(recipe), recipe.objective.reference) == ("kto", 0.3, 1, 2, "org/first")
    assert recipe.data.sources(recipe.data.path)[0].columns == {"messages": "turns", "label": "liked"}
    assert names(groups[CHANGES]) == ["pref_ftx"]
    assert UNKNOWN not in groups


@pytest.mark.parametrize(
    ("command", "divergence", "temperature", "rate", "changes"),
    [
        ("python gkd.py", "forward", 1, 2e-5, ["beta", "lmbda"]),
        ("python gkd.py --lmbda 0 --beta 0 --temperature 0.7", "forward", 1, 2e-5, []),
        ("python gkd.py --lmbda 0 --beta 0.9 --seq_kd", "reverse", 1, 2e-5, ["beta", "seq_kd"]),
        ("trl distillation --temperature 2 --use_vllm", "reverse", 2, 1e-6, ["on-policy sampling"]),
    ],
)
def test_distillation_from_trl(command, divergence, temperature, rate, changes):
    recipe, groups = imported(f"{command} {TEACHER} --teacher_model_revision v2")
    objective = recipe.objective
    assert (objective.name, objective.teacher) == ("distill", "org/large@v2")
    assert (objective.divergence, objective.temperature, recipe.optimizer.lr) == (divergence, temperature, rate)
    assert names(groups.get(CHANGES, [])) == changes
    assert (recipe.data.train_on == "last") == ("gkd" in command)
    assert UNKNOWN not in groups


def test_distillation_from_axolotl_asks_for_the_teacher():
    config = (
        "base_model: org/model\nplugins: [axolotl.integrations.kd.KDPlugin]\nkd_trainer: true\nkd_alpha: 0.8\n"
        "kd_ce_alpha: 0.2\nkd_temperature: 2\nsample_packing: true\n"
        "datasets: [{path: org/data, type: axolotl.integrations.kd.chat_template, field_messages: turns, "
        "logprobs_field: top}]"
    )
    recipe, groups = imported(config=config)
    objective = recipe.objective
    assert (objective.divergence, objective.temperature, objective.sft_weight) == ("forward", 2, 0.25)
    assert recipe.data.packing is True
    assert recipe.data.sources(recipe.data.path)[0].columns == {"messages": "turns"}
    assert "top-k" in groups[CHANGES][0]
    assert groups[NOTES][0] == "The recipe has no objective.teacher. Add it."
    assert UNKNOWN not in groups


def test_grpo_counts_prompts_and_names_rewards_without_running_them():
    Path("team").mkdir()
    Path("team/rewards.py").write_text("open('ran', 'w')")
    rewards = "--reward_funcs team.rewards.score accuracy_reward --reward_weights 1 0.5"
    recipe, groups = imported(f"trl grpo {FLAGS} {rewards} --num_generations 4 --gradient_accumulation_steps 2")
    here = Path.cwd()
    assert recipe.objective.reward == {
        f"{here}/team/rewards.py:score": 1,
        f"{here}/trl_rewards.py:accuracy_reward": 0.5,
    }
    assert (recipe.objective.group_size, recipe.train.batch_size) == (4, 8 * 2 * 4 // 4)
    assert recipe.data.max_length == "auto"
    assert any(note.endswith("from trl.rewards import accuracy_reward") for note in groups[NOTES])
    assert not groups.keys() & {CHANGES, UNKNOWN}
    assert not Path("ran").exists()


def test_a_reward_is_found_from_a_recipe_in_another_folder():
    Path("recipes").mkdir()
    Path("recipes/made.yaml").write_text(import_settings(shlex.split(GRPO), lambda: 1).yaml(Path("recipes")))
    assert load_recipe("recipes/made.yaml").objective.reward == {f"{Path.cwd()}/rewards.py:score": 1}


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--beta 0.04", ["beta"]),
        ("--loss_type dr_grpo --scale_rewards false", ["loss_type", "scale_rewards"]),
        ("--scale_rewards none", ["scale_rewards"]),
        ("--top_p 0.9 --top_k 50", ["top_p", "top_k"]),
        ("--num_iterations 2 --mask_truncated_completions", ["num_iterations", "mask_truncated_completions"]),
        ("--steps_per_generation 4", ["steps_per_generation"]),
        ("--generation_batch_size 64", ["generation_batch_size"]),
        ("--per_device_train_batch_size 1 --steps_per_generation 2", ["replies in a step", "steps_per_generation"]),
        ("--use_peft", ["lora_dropout"]),
        ("--beta 0.0 --loss_type dapo --top_p 1.0 --top_k 0 --epsilon_high 0.28 --generation_batch_size 32", []),
    ],
)
def test_grpo_lists_what_changes_the_result(flags, changes):
    _, groups = imported(f"{GRPO} {flags}")
    assert names(groups.get(CHANGES, [])) == changes
    assert UNKNOWN not in groups


def test_grpo_from_axolotl_carries_no_address():
    section = (
        "{use_vllm: true, vllm_server_host: gpu7, vllm_lora_sync: true, num_generations: 4, temperature: 0.7, "
        "max_completion_length: 300, reward_funcs: [rewards.a, rewards.b], reward_weights: [1, 2], beta: 0.001}"
    )
    config = AXOLOTL + f"rl: grpo\nmicro_batch_size: 3\nvllm: {{port: 8000}}\ntrl: {section}"
    recipe, groups = imported("axolotl train job.yaml --gradient-accumulation-steps 2", config)
    objective = recipe.objective
    assert (objective.group_size, objective.temperature, objective.max_new_tokens) == (4, 0.7, 300)
    assert (list(objective.reward.values()), objective.server, recipe.train.batch_size) == ([1, 2], None, 6)
    assert names(groups[CHANGES]) == ["trl.beta"]
    assert {"trl.vllm_server_host", "vllm.port"} <= set(names(groups[HARMLESS]))
    assert UNKNOWN not in groups


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{GRPO} --reward_weights 1 2", "one number for each"),
        (f"{GRPO} --reward_weights heavy", "one number for each"),
        (f"{GRPO} --num_generations 0", "needs 2 or more"),
        (f"trl grpo {FLAGS} --reward_funcs ../../other.score", "no function in a module"),
        (f"python gkd.py {TEACHER} --beta 2", "from 0 to 1"),
    ],
)
def test_settings_that_make_no_sense(command, message):
    with pytest.raises(BadInput, match=message):
        imported(command)


@pytest.mark.slow
def test_the_defaults_are_those_of_the_installed_trl():
    """Writing out every default of a trainer must give the same recipe as writing none, and no unknown setting."""
    from transformers import TrainingArguments
    from trl import DistillationConfig, GRPOConfig, KTOConfig

    inherited = {field.name for field in dataclasses.fields(TrainingArguments)} - {"learning_rate"}
    commands = {KTOConfig: f"trl kto {FLAGS}", GRPOConfig: GRPO, DistillationConfig: f"trl distillation {TEACHER}"}
    for config, command in commands.items():
        defaults = {field.name: field.default for field in dataclasses.fields(config) if field.name not in inherited}
        implied, implied_groups = imported(command)
        written, groups = imported(f"{command} --config job.yaml", json.dumps(defaults).replace("1e-06", "0.000001"))
        for section in ("objective", "data", "train", "optimizer"):
            assert getattr(written, section) == getattr(implied, section)
        assert groups.get(CHANGES) == implied_groups.get(CHANGES)
        assert UNKNOWN not in groups
