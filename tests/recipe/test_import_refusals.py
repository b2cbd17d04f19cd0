"""Settings for a job that shardfit cannot do are refused with the true reason, and others are not."""

import json
import shlex
from pathlib import Path

import pytest

from launcher import BadInput
from launcher.recipe.importing import import_settings

FLAGS = "--model_name_or_path org/model --dataset_name org/data --learning_rate 1e-5"
AXOLOTL = "base_model: org/model\ndatasets: [{path: org/data}]\n"
LLAMA_FACTORY = "model_name_or_path: org/model\nfinetuning_type: lora\n"
FOUNDRY = "train_loader: {dataset: {hf_name: org/data}}\n"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def from_command(command):
    return import_settings(shlex.split(command), lambda: 2)


def from_file(text, name="job.yaml"):
    Path(name).write_text(text)
    return import_settings([name], lambda: 2)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("trl rloo", "other than plain GRPO"),
        ("python async_grpo.py", "other than plain GRPO"),
        ("python grpo_agent.py", "other than plain GRPO"),
        ("trl grpo --reward_model_name_or_path org/judge", "from a reward model"),
        ("trl grpo --reward_funcs org/judge", "from a reward model"),
        ("python grpo/train.py", "add --trainer grpo"),
        ("python train.py --algorithm grpo", "algorithm is grpo"),
        ("python grpo.py --teacher_model_name_or_path org/large", "distillation"),
        ("accelerate launch --num_processes 2 scripts/online_dpo.py", "online reinforcement"),
        ("python runPPO-7b.py", "online reinforcement"),
        ("python ppo/main.py", "online reinforcement"),
        ("python train.py --num_generations 8", "online reinforcement"),
        ("python dpo.py --reward_model_path org/judge", "online reinforcement"),
        ("swift rlhf --rlhf_type grpo", "online reinforcement"),
        ("swift rlhf --rlhf_type gkd", "distillation"),
        ("python distill.py", "add --trainer gkd"),
        ("python gold.py", "another kind of distillation"),
        ("python async_distillation.py", "another kind of distillation"),
        ("trl sft --teacher-model-name-or-path org/large", "distillation"),
        ("python train_bco.py", "unpaired"),
        ("trl kto --loss_type apo_zero_unpaired", "another loss than KTO's"),
        ("python train.py --desirable_weight 2", "add --trainer kto"),
        ("trl dpo --loss_type bco_pair", "another kind of preference"),
        ("python reward_modeling.py", "reward model"),
        ("deepspeed --module package.cli.train_rm", "reward model"),
        ("python prm.py", "reward model"),
        ("autotrain llm --trainer reward", "reward model"),
        ("python train_vlm.py", "images"),
        ("python train_mem.py --vision_tower org/clip", "images"),
        ("python run_speech_recognition.py", "audio"),
        ("python run_glue.py", "classifier"),
        ("autotrain text-classification", "classifier"),
        ("trl sft --use_peft --lora_task_type SEQ_CLS", "classifier"),
        ("python run_mlm.py", "encoder"),
        ("python sft_diffusion.py", "diffusion"),
        ("python merge_lora.py", "merging"),
        ("llamafactory-cli export", "merging"),
        ("python -m axolotl.cli.inference", "inference"),
        ("python sft_eval.py", "evaluation"),
        ("python run_clm.py --do_eval", "evaluation"),
        ("python run_clm.py --do_predict --do_train False", "prediction"),
        ("python src/train.py --stage rm --do_train --finetuning_type lora", "reward model"),
        ("python train.py --from_scratch", "from scratch"),
        ("python train.py --beta 0.1", "names no objective"),
        ("python dpo/train.py", "names no objective"),
    ],
)
def test_a_command_for_another_job(command, reason):
    with pytest.raises(BadInput, match=reason):
        from_command(f"{command} {FLAGS}")


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("python run_clm.py --model_type gpt2 --dataset_name org/data --do_train", "from scratch"),
        ("python sft.py --report_to none", "names no model"),
        ("python widen.py --model_name_or_path org/model --output_dir wide", "nothing in the command shows"),
    ],
)
def test_a_command_that_tunes_no_model(command, reason):
    with pytest.raises(BadInput, match=reason):
        from_command(command)


@pytest.mark.parametrize(
    ("command", "objective"),
    [
        ("python /scratch/train.py", None),
        ("python rlhf/sft.py", None),
        ("python train_and_eval.py --do_train --do_eval", None),
        ("python finetune_r1_distill.py --task text-generation --use_vllm false", None),
        ("python grpo/train.py --trainer sft", None),
        ("trl sft --do_eval", None),
        ("python scripts/run_dpo.py", "dpo"),
        ("python train.py --beta 0.2 --trainer orpo", "orpo"),
        ("python run_simpo.py", "simpo"),
        ("python runGRPO-7b.py", "grpo"),
        ("python grpo/train.py --trainer grpo --num_generations 4", "grpo"),
        ("python distill.py --trainer gkd", "distill"),
        ("python train_kto.py", "kto"),
    ],
)
def test_what_only_looks_like_another_job_is_imported(command, objective):
    made = from_command(f"{command} {FLAGS}")
    assert (made.get("model.name"), made.get("objective.name")) == ("org/model", objective)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (AXOLOTL + "rl: gdpo", "other than plain GRPO"),
        (AXOLOTL + "rl: grpo\ntrl: {rollout_func: games.play}", "rollout_func is set"),
        (AXOLOTL + "rl: grpo\ntrl: {reward_funcs: [judge]}", "from a reward model"),
        (AXOLOTL + "rl: grpo\nplugins: [axolotl.integrations.nemo_gym.NemoGymPlugin]", "other than plain GRPO"),
        (AXOLOTL + "process_reward_model: true", "reward model"),
        (AXOLOTL + "model_type: AutoModelForSequenceClassification", "classifier"),
        (AXOLOTL + "rl: dpo\nkd_trainer: true", "both kd_trainer and rl"),
        (AXOLOTL + "diffusion: {eps: 0.1}", "diffusion"),
        (AXOLOTL + "processor_type: Qwen2AudioProcessor", "audio"),
        (AXOLOTL + "reinit_weights: true", "from scratch"),
        (AXOLOTL + "merge_lora: true", "merging"),
        (AXOLOTL + "gptq: true", "GPTQ base"),
        (AXOLOTL.replace("org/data", "org/data, data_files: [a.jsonl]"), r"reads only \['a.jsonl'\] of org/data"),
        ("base_model: org/model\nmerge_method: ties\nmodels: [{model: org/other}]", "merging"),
        (LLAMA_FACTORY + "infer_backend: vllm", "inference"),
        (LLAMA_FACTORY + "export_dir: merged", "merging"),
        (LLAMA_FACTORY + "do_predict: true\neval_dataset: held", "prediction"),
        (LLAMA_FACTORY + "do_train: false\ndo_eval: true", "evaluation"),
        (LLAMA_FACTORY + "do_train: true\nstage: ppo", "online reinforcement"),
        (LLAMA_FACTORY + "do_train: true\ntrain_from_scratch: true", "from scratch"),
        (LLAMA_FACTORY + "do_train: true\ndataset: photos\ntemplate: qwen2_audio", "audio"),
        ("model: org/model\npeft_config: {name: lora, export_dir: merged}", "merging"),
        ("model: org/model\nsample_backend: hf", "inference"),
        ("model: org/model\nmodel_class: cls\ntrain_dataset: org/data", "classifier"),
        ("model_name_or_path: org/model\nnum_generations: 4", "Write: -- trl grpo --config job.yaml"),
        (FOUNDRY + "model: {name: mpt_causal_lm}", "from scratch"),
        (FOUNDRY + "model: {name: mpt_causal_lm}\nload_path: s3://bucket/last.pt", "Composer checkpoint"),
        (FOUNDRY + "model: {name: hf_t5, pretrained_model_name_or_path: org/model}", "encoder-decoder"),
        ("models: [{model_name: one}]\nicl_tasks: tasks.yaml", "evaluation"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_config_for_another_job(text, reason):
    with pytest.raises(BadInput, match=reason):
        from_file(text)


def test_llama_factorys_description_of_the_data_says_whether_it_has_video():
    Path("data").mkdir()
    described = {"clips": {"columns": {"videos": "files"}}, "chats": {"file_name": "chats.json"}}
    Path("data/dataset_info.json").write_text(json.dumps(described))
    text = LLAMA_FACTORY + "do_train: true\ntemplate: qwen2_vl\nvideo_max_pixels: 1024\ndataset: chats"
    assert from_file(text).get("data.path") == [{"path": "data/chats.json"}]
    with pytest.raises(BadInput, match="clips has a column of videos"):
        from_file(text + ",clips")


def test_a_command_and_its_config_are_judged_together():
    Path("job.yaml").write_text(AXOLOTL)
    assert from_command("axolotl train job.yaml --learning-rate 3e-4").get("optimizer.lr") == 3e-4
    with pytest.raises(BadInput, match="merging"):
        from_command("axolotl merge-lora job.yaml")
    Path("job.yaml").write_text(LLAMA_FACTORY + "do_train: true")
    with pytest.raises(BadInput, match="stage is ppo"):
        from_command("llamafactory-cli train job.yaml stage=ppo")
    with pytest.raises(BadInput, match="named for KTO, and its LLaMA-Factory settings are for supervised"):
        from_command("llamafactory-cli kto job.yaml")


def test_a_scripts_own_name_counts_where_its_program_says_nothing():
    with pytest.raises(BadInput, match=r"online reinforcement learning \(by the name run_grpo\.sh\)"):
        from_file(f"python main.py {FLAGS}", "run_grpo.sh")


def test_of_a_scripts_commands_the_one_that_trains_is_imported():
    made = from_file(f"python tune.py {FLAGS}\npython evaluate.py {FLAGS} --top_p 1 --seed 7", "all.sh")
    assert made.get("train.seed") == 42
    assert made.notes == ["The script also runs evaluate, and that command is not imported."]


def test_the_other_lines_of_a_script_are_not_taken_for_its_command():
    Path("job.yaml").write_text(AXOLOTL)
    lines = ["touch other.yaml", "if [ $A = b ]; then", "pip install --upgrade --quiet axolotl", "fi"]
    made = from_file("\n".join([*lines, "python clean.py rows.json --strict", "axolotl train job.yaml"]), "all.sh")
    assert made.tool == "Axolotl"
    assert [note for note in made.notes if "also runs" in note] == [
        "The script also runs clean, and that command is not imported."
    ]
