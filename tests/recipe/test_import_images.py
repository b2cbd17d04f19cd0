"""Image jobs of other tools become recipes that train the same parts, or say how they differ."""

import json
import shlex
from pathlib import Path

import pytest

from launcher import BadInput, load_recipe
from launcher.recipe.importing import import_settings
from tests.recipe.test_import_settings import CHANGES, HARMLESS, NOTES, UNKNOWN, imported, names

AXOLOTL = "base_model: org/model\nprocessor_type: AutoProcessor\ndatasets: [{path: org/data}]\n"
LLAMA_FACTORY = "model_name_or_path: org/model\nstage: sft\ndo_train: true\ndataset: photos\n"
V1 = "model: org/model\ntrain_dataset: inline.jsonl\n"
TRL = "trl sft --model_name_or_path org/model --dataset_name"
LORA = "adapter: lora\nlora_target_modules: "


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    described = {
        "photos": {"file_name": "sets/photos.json", "columns": {"images": "files"}},
        "on_hub": {"hf_hub_url": "org/data", "columns": {"images": "image"}},
        "chats": {"file_name": "chats.json"},
        "clips": {"columns": {"images": "stills", "videos": "clips"}},
    }
    Path("data/dataset_info.json").write_text(json.dumps(described))
    text = {"messages": [{"role": "user", "content": 'What does "image": mean?'}]}
    Path("text.jsonl").write_text(json.dumps(text))
    Path("column.json").write_text(json.dumps([text | {"images": []}, text | {"images": ["a.png"]}], indent=2))
    for name, kind in (("inline", "image_url"), ("clips", "video_url")):
        row = {"messages": [{"role": "user", "content": [{"type": kind}]}]}
        Path(f"{name}.jsonl").write_text(f"{json.dumps(text)}\n{json.dumps(row)}\n")


def changes(groups):
    return names(groups.get(CHANGES, []))


@pytest.mark.parametrize(
    ("settings", "vision", "changed"),
    [
        ("finetuning_type: full", "frozen", []),
        ("finetuning_type: full\nfreeze_multi_modal_projector: false", "projector", []),
        ("finetuning_type: full\nfreeze_multi_modal_projector: false\nfreeze_vision_tower: false", "all", []),
        ("finetuning_type: full\nfreeze_vision_tower: false", "all", ["freeze_multi_modal_projector"]),
        ("freeze_language_model: false", "frozen", []),
        ("freeze_vision_tower: false", "all", ["freeze_vision_tower"]),
        ("freeze_multi_modal_projector: false", "frozen", ["freeze_multi_modal_projector"]),
        ("lora_target: q_proj,visual.merger.fc", "frozen", []),
        ("additional_target: visual.merger", "projector", []),
        ("additional_target: merger,embed_tokens,lm_head", "projector", []),
        ("additional_target: merger,norm", "projector", ["additional_target"]),
    ],
)
def test_what_llama_factory_trains(settings, vision, changed):
    recipe, groups = imported(config=LLAMA_FACTORY + settings)
    assert (recipe.method.vision, changes(groups)) == (vision, changed)
    assert UNKNOWN not in groups


@pytest.mark.parametrize(
    ("settings", "vision", "changed"),
    [
        ("", "all", []),
        ("freeze_mm_modules: true", "frozen", []),
        ("unfrozen_parameters: [model.language_model.*]", "frozen", ["unfrozen_parameters"]),
        ("adapter: lora\nlora_target_linear: true", "all", ["lora_target_modules"]),
        ("adapter: lora\nlora_target_linear: true\nfreeze_mm_modules: true", "frozen", []),
        (LORA + "'model.language_model.*_proj'", "frozen", []),
        (LORA + "'(?!.*visual).*_proj'", "frozen", []),
        (LORA + "[q_proj]", "frozen", ["lora_target_modules"]),
        (LORA + "'.*(language_model|visual).*_proj'", "all", ["lora_target_modules"]),
        (LORA + "[q_proj, visual.merger.fc]", "projector", ["lora_target_modules"]),
        (LORA + "'.*text_model.*_proj'\nlora_modules_to_save: [connector]", "projector", []),
    ],
)
def test_what_axolotl_trains(settings, vision, changed):
    recipe, groups = imported(config=AXOLOTL + settings)
    assert (recipe.method.vision, changes(groups)) == (vision, changed)
    assert UNKNOWN not in groups


def test_the_targets_keep_only_the_language_models_modules():
    recipe, _ = imported(config=AXOLOTL + LORA + "[q_proj, visual.blocks.0.attn.qkv]")
    assert (list(recipe.method.targets), recipe.method.vision) == (["q_proj"], "all")


@pytest.mark.parametrize(
    ("command", "config", "vision"),
    [
        (f"{TRL} column.json", "", "all"),
        (f"{TRL} org/chart-vqa --use_peft --lora_target_modules all-linear", "", "all"),
        (f"{TRL} column.json --use_peft", "", "frozen"),
        (f"{TRL.replace('trl sft', 'python dpo_vlm.py')} org/data", "", "all"),
        (
            "trl sft --config job.yaml",
            "model_name_or_path: org/model\ndatasets: [{path: a/b, columns: [image]}]",
            "all",
        ),
        ("job.yaml", V1, "all"),
        ("job.yaml", V1 + "peft_config: {name: lora}", "all"),
    ],
)
def test_trl_and_llama_factory_v1_freeze_nothing(command, config, vision):
    recipe, groups = imported(command, config)
    assert (recipe.method.vision, recipe.data.fetch_images) == (vision, False)
    assert any("method.vision=all" in line for line in groups.get(CHANGES, [])) == (recipe.method.name == "lora")


@pytest.mark.parametrize(
    ("command", "config"),
    [
        (f"{TRL} text.jsonl", ""),
        ("job.yaml", V1.replace("inline", "text")),
        ("job.yaml", LLAMA_FACTORY.replace("photos", "chats") + "template: qwen2_vl\nfreeze_vision_tower: false"),
        ("job.yaml", "base_model: org/model\nis_multimodal: true\ndatasets: [{path: org/video-game-reviews}]"),
    ],
)
def test_a_text_job_gets_no_image_key_or_note(command, config):
    _, groups = imported(command, config)
    settings = [line for line in Path("made.yaml").read_text().splitlines() if not line.startswith("#")]
    assert not [line for line in settings + groups.get(NOTES, []) if "image" in line or "vision" in line]


def test_data_that_cannot_be_seen_leaves_the_tower_frozen_and_says_so():
    recipe, groups = imported(f"{TRL} org/data")
    assert recipe.method.vision == "frozen"
    assert any(note.startswith("If the data has images") for note in groups[NOTES])


def test_llama_factorys_pretraining_reads_no_images():
    recipe, _ = imported(config=LLAMA_FACTORY.replace("sft", "pt"))
    assert (recipe.data.path[0].ignore_columns, recipe.data.image_dir) == (["files"], None)


@pytest.mark.parametrize(
    ("config", "folder"),
    [
        (LLAMA_FACTORY, "data"),
        (LLAMA_FACTORY + "media_dir: /pictures", "/pictures"),
        (LLAMA_FACTORY.replace("photos", "on_hub"), None),
        (AXOLOTL.replace("org/data", "column.json"), "."),
        (AXOLOTL.replace("org/data", "data"), None),
        (V1, "."),
    ],
)
def test_images_are_found_where_the_tool_looked_even_from_a_recipe_in_another_folder(config, folder):
    Path("job.yaml").write_text(config)
    Path("recipes").mkdir()
    Path("recipes/made.yaml").write_text(import_settings(["job.yaml"], lambda: 1).yaml(Path("recipes")))
    assert load_recipe("recipes/made.yaml").data.image_dir == (folder and str(Path(folder).resolve()))


def test_a_limit_in_pixels_is_reported_with_the_tokens_to_set():
    recipe, groups = imported(config=LLAMA_FACTORY + "image_max_pixels: 262144\nimage_min_pixels: 9\nvideo_fps: 2")
    assert (recipe.data.image_tokens, recipe.data.path[0].columns) == ("auto", {"images": "files"})
    assert (changes(groups), names(groups[HARMLESS])) == (["image_max_pixels", "image_min_pixels"], ["video_fps"])
    assert "data.image_tokens, to about 256 " in groups[CHANGES][0]
    assert any("data.image_tokens, to about 576 " in note for note in imported(config=LLAMA_FACTORY)[1][NOTES])
    assert "about 300 " in imported(config=AXOLOTL + "image_size: [640, 480]")[1][CHANGES][0]


def test_examples_stay_whole_where_the_tool_cuts_none():
    assert imported(config=AXOLOTL + "sequence_len: 64\nskip_prepare_dataset: true")[0].data.max_length == "auto"
    assert imported(config=AXOLOTL + "sequence_len: 64")[0].data.max_length == 64
    assert imported(f"{TRL.replace('trl sft', 'python sft_vlm.py')} org/data")[0].data.max_length == "auto"
    assert imported(f"{TRL} column.json")[0].data.max_length == 1024


@pytest.mark.parametrize(
    ("command", "config", "reason"),
    [
        ("job.yaml", LLAMA_FACTORY + "freeze_language_model: true", r"frozen \(freeze_language_model"),
        ("job.yaml", AXOLOTL + LORA + "[visual.merger.fc]", r"frozen \(lora_target_modules"),
        ("job.yaml", AXOLOTL + LORA + "'.*vision_tower.*_proj'", r"frozen \(lora_target_modules"),
        ("job.yaml", AXOLOTL + "unfrozen_parameters: [model.visual.*]", r"frozen \(unfrozen_parameters"),
        ("job.yaml", LLAMA_FACTORY.replace("photos", "clips"), "clips has a column of videos"),
        ("job.yaml", LLAMA_FACTORY.replace("photos", "mllm_audio"), "the data is mllm_audio"),
        ("job.yaml", LLAMA_FACTORY.replace("photos", "other") + "video_fps: 2", "video_fps is set"),
        ("job.yaml", AXOLOTL.replace("org/data", "org/text-audio"), "video or audio"),
        ("job.yaml", AXOLOTL + "image_size: large", "image_size is 'large'"),
        ("job.yaml", V1.replace("inline", "clips"), "clips.jsonl has video"),
        (f"{TRL.replace('sft', 'orpo')} column.json", "", "those for SimPO and ORPO read no images"),
        (f"{TRL.replace('trl sft', 'python mpo_vlm.py')} org/data", "", "another kind of preference"),
        ("python sft_vlm.py --model_name_or_path org/model --data_path rows.json", "", "is not TRL's"),
    ],
)
def test_refusals(command, config, reason):
    Path("job.yaml").write_text(config)
    with pytest.raises(BadInput, match=reason):
        import_settings(shlex.split(command), lambda: 1)
