"""Dicts as recipes and as overrides, and DataFrames as data."""

import json
import subprocess
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from omegaconf import OmegaConf

import launcher
from launcher import BadInput, load_recipe
from launcher.data.in_memory import stored_examples
from launcher.recipe.saved import portable_yaml
from launcher.results.generation.prompts import checked_prompts
from tests.support import tiny
from tests.support.tokenizer import chat

MODEL = {"model.name": "org/model"}
AWKWARD_TEXTS = ["${x}", "${train.seed} ${oc.env:HOME}", r"\${x}", "a, b", "'quoted'", '"', "007", "null", "[1]", "a=b"]


def test_a_dict_gives_the_recipe_that_a_file_or_a_list_of_overrides_gives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(
        "defaults: [starter]\nmodel: {name: org/model}\nobjective: {name: dpo, beta: 0.2}\nmethod: qlora\n"
        "data: {path: rows.jsonl, columns: {prompt: Q}}\ntrain: {clip: null}\noptimizer: {betas: [0.8, 0.9]}\n"
    )
    values = {
        "objective.beta": 0.2,
        "objective": "dpo",
        "model": {"name": "org/model"},
        "method": "qlora",
        "data": {"path": "rows.jsonl", "columns.prompt": "Q"},
        "train.clip": None,
        "optimizer.betas": (0.8, np.float64(0.9)),
    }
    expected = load_recipe("mine.yaml").model_dump()
    assert load_recipe({"defaults": ["starter"], **values}).model_dump() == expected
    assert load_recipe("starter", values).model_dump() == expected
    assert load_recipe("starter", OmegaConf.create(values | {"optimizer.betas": [0.8, 0.9]})).model_dump() == expected
    assert load_recipe("mine.yaml", None).model_dump() == expected


def test_a_dict_of_overrides_counts_as_the_command_line_and_a_recipe_dict_as_a_file():
    recipe = load_recipe(MODEL | {"strategy": "fsdp"}, {"train": {"micro_batch_size": np.int64(2)}})
    assert recipe.is_overridden("train.micro_batch_size") and not recipe.is_overridden("strategy.name")
    assert recipe.train.micro_batch_size == 2
    assert "name: fsdp" in portable_yaml(recipe) and "micro_batch_size: auto" in portable_yaml(recipe)


@pytest.mark.parametrize("text", AWKWARD_TEXTS)
def test_a_text_in_a_dict_is_kept_as_it_is_also_in_the_runs_recipe(text, tmp_path):
    values = MODEL | {"data.system_prompt": text, "output": {"prompts": [text]}, "data.template_args": {"note": text}}
    saved = tmp_path / "saved.yaml"
    saved.write_text(portable_yaml(load_recipe(None, values)))
    for recipe in (load_recipe(values), load_recipe(None, values), load_recipe(saved)):
        kept = (recipe.data.system_prompt, recipe.output.prompts, recipe.data.template_args)
        assert kept == (text, [text], {"note": text})


def test_a_path_is_always_local_and_a_date_is_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = {"data.path": [Path("data/train"), {"path": Path("${a}, b.csv")}], "data.date": date(2026, 2, 3)}
    data = load_recipe(MODEL, values).data
    assert [source.path for source in data.sources(data.path)] == [
        f"{tmp_path}/data/train",
        f"{tmp_path}/${{a}}, b.csv",
    ]
    assert data.date == "2026-02-03"


def circular():
    values = {}
    values["data"] = values
    return values


@pytest.mark.parametrize(
    ("recipe", "overrides", "complaint"),
    [
        (MODEL | {"train": {"stepz": 1}}, (), r"train.stepz \(in the recipe dict\) is not a recipe key.*train.steps"),
        (MODEL, {"train.steps": "many"}, "train.steps='many'"),
        (MODEL, {"train": {"metrics": [len]}}, 'train.metrics .* name it as "file.py:function"'),
        (MODEL | {"data": pd.DataFrame({"text": ["a"]})}, (), "cannot be a DataFrame.*argument data="),
        (MODEL, {"method.targets": {"q_proj"}}, "method.targets .* cannot be a set"),
        (circular(), (), "nested past the limit"),
        (MODEL | {"train": {"_target_": "os.system"}}, (), "a recipe is data"),
        (MODEL, [{"train.steps": 1}], "or one dict"),
        (["model.name=org/model"], (), "Overrides are the second argument"),
    ],
)
def test_a_mistake_in_a_dict_is_named(recipe, overrides, complaint):
    with pytest.raises(BadInput, match=complaint):
        load_recipe(recipe, overrides)


def stored(frame):
    return json.loads(stored_examples(frame, "data").read_text())


def test_a_frames_cells_become_what_a_json_file_would_hold():
    frame = pd.DataFrame(
        {
            "whole": [42, np.nan],
            "real": [2.0, 3.0],
            "single": np.array([0.1, np.nan], dtype=np.float32),
            "nullable": pd.array([pd.NA, 2**60 + 1], dtype="Int64"),
            "text": pd.array(["a", pd.NA], dtype="string"),
            "kind": pd.Categorical([None, "b"]),
            "flag": [True, False],
            "day": pd.to_datetime(["2026-02-03", None]),
            "price": [Decimal("2.50"), None],
            7: [np.array([5, 6]), np.array([{"a": np.int64(1), "b": None}])],
        }
    )
    first = {"whole": 42, "real": 2.0, "single": 0.1, "text": "a", "flag": True, "day": "2026-02-03", "price": "2.50"}
    second = {"real": 3.0, "nullable": 2**60 + 1, "kind": "b", "flag": False, "7": [{"a": 1}]}
    assert json.dumps(stored(frame)) == json.dumps([first | {"7": [5, 6]}, second])


def test_a_named_index_is_a_column_and_any_other_index_is_not():
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]
    frame = pd.DataFrame(rows, index=[9, 9])
    assert stored(frame) == stored(frame.set_index("prompt")) == stored(frame.set_index("prompt", drop=False)) == rows
    assert stored(frame.set_index(["prompt", "completion"])) == rows
    assert stored(frame["prompt"]) == [{"text": "a"}, {"text": "c"}]


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "several columns named 'text'"),
        (pd.DataFrame({("a", "text"): ["b"]}), "have 2 levels"),
        (pd.DataFrame({"text": []}), "holds no examples"),
    ],
)
def test_an_ambiguous_or_empty_frame_is_refused(chat_model, frame, complaint):
    with pytest.raises(BadInput, match=complaint):
        launcher.prepare({"model.name": chat_model}, data=frame)


def test_a_frame_from_parquet_gives_the_tokens_of_its_rows(chat_model, tmp_path):
    rows = [chat(f"say {n}", str(n) * n) for n in range(1, 9)]
    rows[0]["system"] = "Be brief."
    pd.DataFrame(rows).to_parquet(tmp_path / "chats.parquet")
    frame = pd.read_parquet(tmp_path / "chats.parquet")
    files = {
        "data.path": tiny.write_jsonl(tmp_path / "train.jsonl", rows[:6]),
        "data.eval_path": tiny.write_jsonl(tmp_path / "test.jsonl", rows[6:]),
    }
    from_frames = launcher.prepare({"model.name": chat_model}, data=frame[:6], eval_data=frame[6:])
    assert from_frames["tokens"] == launcher.prepare({"model.name": chat_model}, files)["tokens"]


def test_a_frames_column_names_are_never_taken_for_prompts():
    frame = pd.DataFrame({"question": ["Why?", "How?"]}, index=[5, 3])
    assert checked_prompts(frame["question"]) == ["Why?", "How?"]
    with pytest.raises(BadInput, match="one column of a DataFrame"):
        checked_prompts(frame)


def test_a_list_of_rows_does_not_import_pandas():
    program = "import sys; from launcher.arguments import *; all_overrides({}, ['a']); print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
