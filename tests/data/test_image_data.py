"""Data with images, in the forms that people have it, up to the parsed example."""

import base64
import csv
import hashlib
import io
import json
import os
import shutil
import struct
import subprocess
import sys
import threading
import time
import zipfile
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

from launcher.data.examples import Text, parse_example
from launcher.data.images import decoding, digests, fetching
from launcher.data.images.decoding import decode_image
from launcher.data.images.files import IMAGE_MARK
from launcher.data.images.values import image_file
from launcher.data.in_memory import stored_examples
from launcher.data.readers import readers_of
from launcher.data.readers.image_features import undecoded_rows
from launcher.data.survey import Survey
from launcher.errors import BadInput
from launcher.recipe.compose import load_recipe
from launcher.recipe.saved import without_local_paths
from launcher.results.generation.prompts import checked_prompts
from launcher.results.opening import recipe_of
from tests.support.in_process import read_prompts


def encoded(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


PICTURES = {name: encoded(Image.new("RGB", (4, 3), name)) for name in ("red", "blue")}
PICTURES["turned"] = encoded(Image.new("RGB", (4, 2), "green"), "JPEG", exif=turned(6))
NAMES = {hashlib.sha256(content).hexdigest(): name for name, content in PICTURES.items()}
BASE64 = base64.b64encode(PICTURES["red"]).decode()
URI = f"data:image/png;base64,{BASE64}"
QA = {"prompt": "Q", "completion": "A"}
SIDES = {"chosen": "good", "rejected": "bad"}


def chat(*content, **more):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return {"messages": [{"role": "user", "content": content, **more}, {"role": "assistant", "content": "A"}]}


def shown(example):
    """Shows an example as "user: [red]Q | assistant: A", with each image's name in place of its mark."""
    turns = getattr(example, "messages", [])
    text = example.text if isinstance(example, Text) else " | ".join(f"{t['role']}: {t['content']}" for t in turns)
    assert text.count(IMAGE_MARK) == len(example.images)
    assert not any("images" in turn for turn in turns)
    for image in example.images:
        assert hashlib.sha256(image.path.read_bytes()).hexdigest() == image.digest
        text = text.replace(IMAGE_MARK, f"[{NAMES[image.digest]}]", 1)
    return text


def reader_of(path, *overrides):
    return readers_of(load_recipe(None, ["model.name=any", f"data.path={path}", *overrides]))[0]


def examples_in(path, *overrides):
    reader = reader_of(path, *overrides)
    survey = Survey.of(reader, 100)
    if survey.problem:
        raise BadInput(survey.problem)
    return [parse_example(record, source, 100, reader.kind) for source, record in reader]


def shown_in(path, *overrides):
    return list(map(shown, examples_in(path, *overrides)))


def with_pictures(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in PICTURES.items():
        (folder / f"{name}.png").write_bytes(content)
    return folder


def write(file, *rows):
    if file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(list(rows)), file)
    elif file.suffix == ".csv":
        with file.open("w", newline="") as stream:
            csv.writer(stream).writerows([rows[0].keys(), *(row.values() for row in rows)])
    else:
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDFIT_CACHE", str(tmp_path / "cache"))
    with_pictures(tmp_path / "data" / "sub")
    return with_pictures(tmp_path / "data")


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        (QA | {"image": "red.png"}, "[red]Q"),
        (QA | {"Image Path": " sub\\red.png"}, "[red]Q"),
        (QA | {"images": ["red.png", URI, {"path": "blue.png", "bytes": None}]}, "[red][red][blue]Q"),
        (QA | {"image": BASE64}, "[red]Q"),
        (QA | {"images": []}, "Q"),
        (QA | {"image": "red.png", "image_url": "https://example.org/red.png", "file_name": "1.png"}, "[red]Q"),
        (QA | {"prompt": "<image>\n or <image>?", "images": ["blue.png", "red.png"]}, "[blue]\n or [red]?"),
        (QA | {"prompt": "", "image": "red.png"}, "[red]"),
        ({"id": "a 1", "answer": "A", "image": "red.png"}, "[red]"),
        ({"instruction": "Q", "input": "<image>", "output": "A", "image": "red.png"}, "Q\n\n[red]"),
        ({"text": "A", "image": "red.png", "style": "photo"}, "[red]"),
        ({"caption": "A", "image": "red.png"}, "[red]"),
        ({"messages": [{"role": "assistant", "content": "A"}], "image": "red.png"}, "[red]"),
        (chat("Q", {"type": "image"}) | {"images": ["red.png"]}, "Q[red]"),
        (chat({"type": "image", "image": "red.png"}, "Q") | {"images": ["red.png"]}, "[red]Q"),
        (chat({"type": "image", "path": "red.png"}, "<image>") | {"image": "blue.png"}, "[red][blue]"),
        (chat(*({"type": "image", "index": at} for at in (1, 0))) | {"images": [URI, "blue.png"]}, "[blue][red]"),
        (chat({"type": "image", "base64": BASE64}), "[red]"),
        (chat("Q", {"type": "image_url", "image_url": {"url": URI, "detail": "low"}}), "Q[red]"),
        (chat({"type": "input_image", "image_url": URI}), "[red]"),
        (chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}), "[red]"),
        (chat("Q", images=[BASE64]), "[red]Q"),
        (chat("Q<image>", image="blue.png"), "Q[blue]"),
        (chat("Q", {"type": "image_url", "image_url": {"url": "red.png"}}, images=["red.png"]), "Q[red]"),
        (chat(*({"type": "image", "index": at} for at in (2, 1))) | {"images": [URI, "blue.png"]}, "[blue][red]"),
        (chat({"type": "image_url", "value": "red.png"}, {"type": "text", "value": "Q"}), "[red]Q"),
        ({"question": "Q", "caption": "A", "image": "red.png"}, "[red]Q"),
        ({"prompt": "Q", "text": "A", "image": "red.png"}, "[red]Q"),
        (QA | {"image": "red.png", "coco_url": "https://example.org/1.png"}, "[red]Q"),
    ],
)  # fmt: skip
def test_each_form_puts_its_images_in_their_places(folder, row, asked):
    assert shown_in(write(folder / "a.jsonl", row, row)) == [f"user: {asked} | assistant: A"] * 2


def test_images_follow_the_order_of_the_turns(folder):
    said = [("system", "S"), ("human", "<image>"), ("gpt", "A"), ("human", "And <image>"), ("gpt", "B")]
    placed = {"conversations": [{"from": role, "value": value} for role, value in said], "images": [URI, "blue.png"]}
    unplaced = {"instruction": "Q", "output": "A", "system": "S", "history": [["H", "I"]], "image": "red.png"}
    text = {"text": "See <image>.", "image": f"file://{folder}/blue.png"}
    assert shown_in(write(folder / "a.jsonl", placed, unplaced, text)) == [
        "system: S | user: [red] | assistant: A | user: And [blue] | assistant: B",
        "system: S | user: [red]H | assistant: I | user: Q | assistant: A",
        "See [blue].",
    ]


@pytest.mark.parametrize(
    ("row", "error"),
    [
        (QA | {"image": "gone.png"}, r"the image /.*/gone.png is missing.*data.image_dir.*ignore_columns=image"),
        (QA | {"image": "red.pn"}, "image=red.pn, which names no image file"),
        (QA | {"image": "sub/"}, "is not a file"),
        (QA | {"image": "./a.jsonl"}, "a.jsonl is broken, or is in none of the formats"),
        (QA | {"image": "data:image/png;base64,A"}, "not valid base64"),
        (QA | {"image": "https://example.invalid/a.png?key=secret"}, r"a.png is a URL.*data.fetch_images=true"),
        (QA | {"image": "s3://bucket/a.png"}, "only HTTP and HTTPS"),
        (QA | {"prompt": "<image><image>", "image": "red.png"}, "2 placeholders and 1 image "),
        (QA | {"prompt": "<image>", "images": [URI, URI]}, "1 placeholder and 2 images"),
        (QA | {"prompt": "<image>"}, "1 placeholder and 0 images"),
        ({"text": "<image><image>", "image": "red.png"}, "2 placeholders and 1 image "),
        (chat({"type": "image"}), "1 placeholder and 0 images"),
        (chat({"type": "image", "url": URI}) | {"image": "blue.png"}, "0 placeholders and 1 image "),
        (chat({"type": "input_image", "file_id": "f"}), "an image part with 'file_id'"),
        (chat({"type": "video", "video": "a.mp4"}), "type 'video', and only text and images"),
        (chat({"type": "image", "url": URI}, images=["blue.png"]), "lists others beside them"),
        (chat(*[{"type": "image", "index": 1}] * 2) | {"images": [URI, "blue.png"]}, r"indices \[1, 1\]"),
        (chat({"type": "image", "index": 5}) | {"images": [URI]}, r"indices \[5\]"),
        (QA | {"image": "red.png", "second_image_url": "https://example.org/b.png"}, "second_image_url, which holds"),
        ({"prompt": "Q", "caption": "A", "image": "red.png"}, "prompt=prompt .*completion=caption.*text=caption"),
        ({"query": "Q", "text": "A", "image": "red.png"}, "prompt=query .*completion=text"),
        ({"text": "Q", "answer": "A", "image": "red.png"}, "prompt=text .*completion=answer"),
        ({"question": "Q", "caption": "C", "solution": "A", "image": "red.png"}, "prompt=question .*=solution"),
        ({"prompt": "Q", "text": "A"}, "prompt=prompt .*completion=text"),
        (chat("Q", audios=["a.wav"]), "holds audios"),
        (QA | {"videos": ["a.mp4"]}, "videos, which holds media, and only text and images"),
        (QA | {"image": "red.png", "mask": "blue.png"}, "mask, which holds media, but only image is read"),
        (QA | {"photo": "red.png"}, "add data.columns.images=photo"),
        ({"query": "Q", "answer": "A", "image": "red.png"}, "data.columns.prompt=query"),
        ({"input_ids": [1, 2], "image": "red.png"}, "both token ids and image"),
        (QA | {"prompt": IMAGE_MARK, "image": "red.png"}, "U\\+FDD1"),
        (chat(IMAGE_MARK, {"type": "image", "url": URI}), "U\\+FDD1"),
        (QA | {"tools": [{"name": IMAGE_MARK}], "image": "red.png"}, "U\\+FDD1"),
    ],
)
def test_a_bad_row_is_named_by_its_file_and_line(folder, row, error):
    with pytest.raises(BadInput, match=f"a.jsonl, line 2.*{error}"):
        examples_in(write(folder / "a.jsonl", QA | {"image": "red.png"}, row))


def test_a_placeholder_is_text_only_in_data_without_images(folder):
    lone = QA | {"prompt": f"<image>{IMAGE_MARK}"}
    file = write(folder / "a.jsonl", lone, lone | {"image": "red.png", "prompt": "Q"})
    with pytest.raises(BadInput, match="line 1: it has 1 placeholder and 0 images"):
        examples_in(file)
    ignoring = examples_in(file, "data.ignore_columns=image")
    assert [(one.messages[0]["content"], one.images) for one in ignoring] == [(lone["prompt"], ()), ("Q", ())]


def test_both_sides_of_a_pair_have_the_prompts_images(folder):
    def whole(reply, question):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]

    parts = [{"type": "image", "image": "red.png"}, {"type": "text", "text": "Q"}]
    rows = [
        SIDES | {"prompt": "Q", "images": ["red.png"], "rejected_images": [URI]},
        SIDES | {"prompt": [{"role": "user", "content": parts}]},
        {side: whole(reply, parts) for side, reply in SIDES.items()} | {"prompt": "Q"},
        {side: whole(reply, "<image>Q") for side, reply in SIDES.items()} | {"image": "red.png"},
    ]
    for pair in examples_in(write(folder / "a.jsonl", *rows), "objective=dpo"):
        assert shown(pair.chosen) == "user: [red]Q | assistant: good"
        assert shown(pair.rejected) == "user: [red]Q | assistant: bad"
    (pair,) = examples_in(write(folder / "a.jsonl", SIDES | {"image": "red.png"}), "objective=dpo")
    assert shown(pair.rejected) == "user: [red] | assistant: bad"
    other = [{"type": "image", "image": "blue.png"}, parts[1]]
    for row, error in (
        (rows[0] | {"rejected_images": ["blue.png"]}, "rejected_images differs"),
        (rows[0] | {"rejected": "<image>"}, "rejected has an image in its reply"),
        (rows[2] | {"rejected": whole("bad", other)}, "should begin with the same prompt"),
    ):
        with pytest.raises(BadInput, match=f"line 1: .*{error}"):
            examples_in(write(folder / "a.jsonl", row), "objective=dpo")


def test_the_keys_in_the_refusal_settle_a_caption(folder):
    file = write(folder / "a.jsonl", {"prompt": "Q", "caption": "A", "image": "red.png"})
    assert shown_in(file, "data.columns.text=caption") == ["user: [red] | assistant: A"]
    asking = ["data.columns.prompt=prompt", "data.columns.completion=caption"]
    assert shown_in(file, *asking) == ["user: [red]Q | assistant: A"]


@pytest.mark.parametrize(
    ("name", "row", "asked"),
    [
        ("a.jsonl", {"question_id": 1, "text": "Q"}, "Q"),
        ("a.csv", {"text": "Q", "answer": "A"}, "Q"),
        ("a.jsonl", {"prompt": "Q", "text": "A"}, "Q"),
        ("a.jsonl", {"prompt": "Q", "caption": "A"}, "Q"),
        ("a.jsonl", {"query": "Q", "caption": "A"}, "Q"),
        ("metadata.jsonl", {"question": "Q", "caption": "A"}, "Q"),
        ("a.jsonl", {"caption": "A"}, ""),
        ("metadata.jsonl", {"text": "A"}, ""),
    ],
)
def test_a_file_of_prompts_keeps_its_questions(folder, name, row, asked):
    file = write(folder / name, row | {"image": "red.png"})
    for overrides in ([], ["data.path=a.csv", "data.columns.text=caption"]):
        (prompt,) = read_prompts(file, load_recipe(None, ["model.name=any", *overrides]).data)
        assert shown(prompt) == f"user: [red]{asked}"


def test_indices_may_start_again_in_each_turn(folder):
    turns = [chat(*({"type": "image", "index": at} for at in indices))["messages"] for indices in ([0], [1, 0])]
    file = write(folder / "a.jsonl", {"messages": turns[0] + turns[1], "images": [URI, "blue.png", "turned.png"]})
    assert shown_in(file) == ["user: [red] | assistant: A | user: [turned][blue] | assistant: A"]


def test_a_turn_of_llama_factory_v1_keeps_its_weight(folder):
    said = [("user", 0.0), ("assistant", 0.0), ("user", 0.0), ("assistant", 1.0)]
    content = [{"type": "text", "value": "A"}]
    turns = [{"role": role, "content": content, "loss_weight": weight} for role, weight in said]
    assert examples_in(write(folder / "a.jsonl", {"messages": turns}))[0].replies == [3]


def test_text_whose_image_column_holds_no_image_stays_text(folder):
    declared = "data.format=prompt_completion"
    for more, overrides in (
        ({"image": "swebench/sweb.eval.x86_64.foo"}, [declared]),
        ({"img": {"w": 3}}, []),
        ({"img": {"source": "scan", "data": [1]}}, []),
    ):
        assert shown_in(write(folder / "a.jsonl", QA | more), *overrides) == ["user: Q | assistant: A"]
    (folder / "sub/bare").write_bytes(PICTURES["red"])
    assert "[red]" in shown_in(write(folder / "a.jsonl", QA | {"image": "sub/bare"}), declared)[0]
    with pytest.raises(BadInput, match="is missing"):
        examples_in(write(folder / "a.jsonl", QA | {"image": "sub/gone.png"}), declared)


def test_several_image_columns_are_named_in_the_log(folder, messages):
    examples_in(write(folder / "metadata.csv", QA | {"file_name": "red.png", "original_file_name": "blue.png"}))
    assert "from the columns 'file_name', 'original_file_name'" in messages.text


def undecoded(path):
    rows = datasets.Dataset.from_list([QA | {"image": {"bytes": None, "path": path}}])
    return rows.cast_column("image", datasets.Image())


def test_a_hub_data_set_names_only_files_in_the_caches_and_the_image_folder(folder, monkeypatch):
    def from_the_hub(path, *overrides):
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **options: undecoded(path))
        return shown_in("team/pictures", *overrides)[0]

    monkeypatch.setenv("HOME", str(folder))
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.writestr("a.png", PICTURES["red"])
    for path in (f"{folder}/red.png", "~/red.png", f"file://{folder}/red.png", f"zip://a.png::{folder}/a.zip"):
        with pytest.raises(BadInput, match=r"may not name the local file.*data\.image_dir"):
            from_the_hub(path)
        assert "[red]" in from_the_hub(path, f"data.image_dir={folder}")
    for path in ("../red.png", "..\\red.png", f"{folder.parent}/cache/../data/red.png"):
        with pytest.raises(BadInput, match="may not name the local file"):
            from_the_hub(path, f"data.image_dir={folder}/sub")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "sub")
    assert "[red]" in from_the_hub(f"{folder}/sub/red.png")


def test_a_callers_prompt_may_name_any_file(folder):
    (prompt,) = checked_prompts(chat({"type": "image", "path": f"{folder}/red.png"})["messages"])
    assert shown(prompt) == "user: [red]"


def test_a_chain_of_protocols_is_not_opened(folder, server, monkeypatch):
    url, asked = server
    for path in (f"zip://a.png::{url}/z.zip::/x", f"zip://a.png::{url}/z.zip", f"tar://a.png::/x::{url}/z.tar"):
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, path=path, **options: undecoded(path))
        with pytest.raises(BadInput, match=r"row 1: .*cannot be fetched"):
            examples_in("team/pictures")
    assert not asked


def test_a_models_record_sets_only_the_keys_that_shardfit_writes(tmp_path, messages):
    settings = {"data.fetch_images": True, "data.image_dir": "/", "data.system_prompt": "S"}
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "shardfit.json").write_text(json.dumps({"base": {"name": "any"}, "settings": settings}))
    data = recipe_of(str(tmp_path), []).data
    assert (data.fetch_images, data.image_dir, data.system_prompt) == (False, None, "S")
    assert "may not set 'data.fetch_images, data.image_dir'" in messages.text


@pytest.mark.parametrize("template", ["/secret/{id}.jpg", "~/secret/{id}.jpg", '["file:///secret/{id}.jpg"]'])
def test_a_model_card_has_no_folder_of_images(template):
    columns = {"columns": {"images": template, "prompt": "/a/{b}"}}
    card = without_local_paths(json.dumps({"data": columns | {"path": [columns | {"path": "team/pictures"}]}}))
    assert "secret" not in card
    assert card.count("{id}.jpg") == card.count("/a/{b}") == 2


def test_a_csv_cell_may_hold_a_list_or_nothing(folder):
    lists = ['["red.png", "sub\\\\blue.png"]', "['red.png', 'blue.png']", "['red.png' 'blue.png']"]
    file = write(folder / "a.csv", *(QA | {"images": cell} for cell in [*lists, "", "[]", "NaN"]))
    assert shown_in(file) == ["user: [red][blue]Q | assistant: A"] * 3 + ["user: Q | assistant: A"] * 3


def test_an_accent_may_be_spelt_as_on_macos(folder):
    (folder / "red.png").rename(folder / "cafe\u0301.png")
    assert "[red]" in shown_in(write(folder / "a.csv", QA | {"image": "caf\u00e9.png"}))[0]


def test_a_file_name_that_is_no_image_is_not_passed_over(folder):
    rows = [{"file_name": name, "text": "A"} for name in ("red.png", "blue")]
    with pytest.raises(BadInput, match="line 3 has file_name=blue, which names no image file"):
        examples_in(write(folder / "metadata.csv", *rows))
    assert shown_in(write(folder / "metadata.csv", rows[1])) == ["A"]


def test_the_folder_and_the_column_can_be_named(folder, monkeypatch):
    file = write(folder.parent / "a.jsonl", QA | {"photo": "red.png", "id": "blue"})
    monkeypatch.chdir(folder)
    assert "[red]" in shown_in(file, "data.image_dir=sub", "data.columns.images=photo")[0]
    assert "[blue]" in shown_in(file, "data.columns.images='data/{id}.png'", "data.ignore_columns=photo")[0]
    recipe = folder.parent / "recipe.yaml"
    recipe.write_text("data: {path: [{path: a.jsonl, image_dir: data/sub, columns: {images: photo}}]}")
    (reader,) = readers_of(load_recipe(recipe, ["model.name=any"]))
    assert list(Survey.of(reader, 100).image_files.values()) == [folder / "sub/red.png"]


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
def test_an_image_folder_is_read_by_its_metadata(tmp_path, name):
    write(with_pictures(tmp_path / "train") / name, {"file_name": "red.png", "text": "A"})
    reader = reader_of(tmp_path)
    assert len(list(reader)) == 1
    assert not reader.notes
    write(with_pictures(tmp_path / "test") / name, {"a_file_name": "blue.png", "b_file_name": "red.png"} | QA)
    assert shown_in(tmp_path) == ["user: [red] | assistant: A"]
    assert shown_in(tmp_path, "data.split=test") == ["user: [blue][red]Q | assistant: A"]


def test_one_metadata_file_may_serve_several_splits(tmp_path):
    for split in ("train", "test"):
        with_pictures(tmp_path / split)
    with pytest.raises(BadInput, match=r"holds no examples.*metadata\.csv"):
        examples_in(tmp_path)
    rows = [{"file_names": [name], "caption": "A"} for name in ("test/blue.png", "train/red.png")]
    write(tmp_path / "metadata.jsonl", *rows)
    assert shown_in(tmp_path) == ["user: [red] | assistant: A"]
    assert len(shown_in(tmp_path / "metadata.jsonl")) == 2


def test_embedded_images_keep_their_bytes(folder, monkeypatch):
    cells = [[{"bytes": PICTURES["turned"], "path": "x.jpg"}, {"bytes": None, "path": str(folder / "red.png")}], []]
    rows = [QA | {"images": cell} for cell in cells]
    data_set = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    data_set.save_to_disk(folder / "saved")
    monkeypatch.chdir(folder)
    objects = [QA | {"images": [Image.open(io.BytesIO(PICTURES["turned"])), "red.png"]}, QA]
    raw = [QA | {"images": (PICTURES["turned"], folder / "red.png")}, QA]
    in_memory = [stored_examples(examples, "data") for examples in (data_set, objects, raw, rows)]
    for path in (write(folder / "a.parquet", *rows), folder / "saved", *in_memory):
        assert shown_in(path) == ["user: [turned][red]Q | assistant: A", "user: Q | assistant: A"]
    assert isinstance(data_set[0]["images"][0], Image.Image)
    assert next(iter(undecoded_rows(data_set.to_iterable_dataset())))["images"][0]["bytes"] == PICTURES["turned"]


def test_an_image_inside_an_archive_is_read_from_it(folder):
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.writestr("a.png", PICTURES["red"])
    paths = datasets.Dataset.from_dict({"image": [{"bytes": None, "path": f"zip://a.png::{folder}/a.zip"}]})
    (row,) = undecoded_rows(paths.cast_column("image", datasets.Image()))
    assert row["image"]["bytes"] == PICTURES["red"]


def test_an_edited_pil_image_keeps_its_edit(folder):
    with Image.open(folder / "red.png") as image:
        image.paste("blue", (0, 0, 1, 1))
        assert decode_image(image_file(image).path).getpixel((0, 0)) == (0, 0, 255)


def test_images_count_by_their_content(folder):
    def survey(place, name):
        return Survey.of(reader_of(write(place / "a.jsonl", QA | {"image": name})), 100)

    first = survey(folder, "red.png")
    assert list(first.image_files.values()) == [folder / "red.png"]
    for same in (survey(shutil.copytree(folder, folder.parent / "moved"), "sub/red.png"), survey(folder, URI)):
        assert (same.fingerprint, same.keys) == (first.fingerprint, first.keys)
    (folder / "red.png").write_bytes(PICTURES["blue"])
    other = survey(folder, "red.png")
    assert other.fingerprint != first.fingerprint
    assert not set(other.keys) & set(first.keys)


def test_a_file_is_hashed_again_only_once_it_has_changed(folder, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_SECONDS", -1)
    checked = []
    monkeypatch.setattr(decoding, "check_header", lambda _, name: checked.append(name))
    reader = reader_of(write(folder / "a.jsonl", QA | {"images": ["red.png", "blue.png"]}))
    first = Survey.of(reader, 100)
    monkeypatch.setattr(digests, "_known", {})
    assert Survey.of(reader, 100).fingerprint == first.fingerprint
    assert len(checked) == 2
    (folder / "red.png").write_bytes(PICTURES["turned"])
    assert Survey.of(reader, 100).fingerprint != first.fingerprint
    assert len(checked) == 3


def test_text_does_not_import_pillow(folder):
    program = (
        "import sys; from launcher.data.survey import Reader, Source, Survey; "
        f"Survey.of(Reader([Source(path='{write(folder / 'a.jsonl', QA | {'id': 1})}', format='auto')]), 9); "
        "print('PIL' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.fixture
def server(monkeypatch):
    """Serves pictures and several kinds of failure on loopback, and lists the paths that were asked for."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path[1:].partition("?")[0]
            asked.append(name)
            time.sleep(0.5 if name == "slow" else 0)
            moved = {"moved": "/blue", "ftp": f"ftp://127.0.0.1:{self.server.server_port}/red"}.get(name)
            body = (PICTURES | {"page": b"<html>", "large": bytes(5000), "short": PICTURES["red"]}).get(name, b"")
            self.send_response(302 if moved else 200 if body else 404)
            self.send_header("Location", moved or "")
            self.send_header("Content-Length", str(len(body) + (name == "short")))
            if name != "slow":
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def test_a_url_is_fetched_once_and_only_on_request(folder, server):
    url, asked = server
    file = write(folder / "a.jsonl", *(QA | {"image": f"{url}/{name}"} for name in ["red"] * 30 + ["moved"]))
    with pytest.raises(BadInput, match=r"line 1: .*data\.fetch_images=true"):
        examples_in(file)
    assert not asked
    for _ in range(2):
        expected = ["user: [red]Q | assistant: A"] * 30 + ["user: [blue]Q | assistant: A"]
        assert shown_in(file, "data.fetch_images=true") == expected
    assert sorted(asked) == ["blue", "moved", "red"]


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("gone", "answered 404"),
        ("page", "none of the formats"),
        ("large", "larger than the limit"),
        ("short", "closed before the end"),
        ("slow", "timed out"),
        ("ftp", "not HTTP or HTTPS"),
    ],
)
def test_a_failed_download_is_named_without_its_query(folder, server, monkeypatch, name, error):
    monkeypatch.setattr(fetching, "MAX_DOWNLOAD_BYTES", 4000)
    if name == "slow":
        monkeypatch.setattr(fetching, "_SILENT_SECONDS", 0.1)
    file = write(folder / "a.jsonl", QA | {"image": f"{server[0]}/{name}?key=secret"})
    with pytest.raises(BadInput, match=f"line 1: the image at {server[0]}/{name} .*{error}"):
        examples_in(file, "data.fetch_images=true")


def decoded(tmp_path, content):
    (tmp_path / "image").write_bytes(content)
    image = decode_image(tmp_path / "image")
    assert image.mode == "RGB"
    return np.asarray(image)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation_is_applied_once(tmp_path, kind):
    noise = Image.frombytes("RGB", (5, 3), os.urandom(45))
    for orientation in range(1, 9):
        content = encoded(noise, kind, exif=turned(orientation))
        assert np.array_equal(decoded(tmp_path, content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
        assert 0x0112 not in decode_image(tmp_path / "image").getexif()


def row_of(dtype, *values):
    return Image.fromarray(np.array([values], dtype))


@pytest.mark.parametrize(
    ("content", "greys"),
    [
        (encoded(row_of(np.uint8, [0, 0, 0, 0], [0, 0, 0, 128], [0, 0, 0, 255])), [255, 127, 0]),
        (encoded(row_of(np.uint8, [0, 0], [9, 255])), [255, 9]),
        (encoded(row_of(np.uint8, 0, 9).convert("P"), transparency=0), [255, 9]),
        (encoded(row_of(np.uint8, 0, 9).convert("RGB"), transparency=(0, 0, 0)), [255, 9]),
        (encoded(row_of(np.uint16, 0, 257 * 100, 65535)), [0, 100, 255]),
        (encoded(row_of(np.uint16, 0, 257), transparency=0), [255, 1]),
        (encoded(row_of(">u2", 0, 257 * 100), "TIFF"), [0, 100]),
        (b"P5 2 1 65535\n\0\0\0\xff", [0, 1]),
        (encoded(row_of(np.int32, -1000, 0, 4000), "TIFF"), [0, 51, 255]),
        (encoded(row_of(np.float32, 0, 0.2, np.nan), "TIFF"), [0, 51, 0]),
        (encoded(row_of(np.float32, 7, 200), "TIFF"), [7, 200]),
        (encoded(row_of(np.uint8, 0, 200).convert("CMYK"), "TIFF"), [0, 200]),
        (encoded(row_of(np.uint8, 9), "GIF", save_all=True, append_images=[row_of(np.uint8, 99)]), [9]),
    ],
    ids=["RGBA", "LA", "palette", "tRNS", "16", "16-tRNS", "16-big", "PGM", "int", "unit", "float", "CMYK", "GIF"],
)
def test_every_mode_becomes_what_a_person_sees(tmp_path, content, greys):
    assert decoded(tmp_path, content).tolist() == [[[grey] * 3 for grey in greys]]


def claiming(side):
    """A small PNG file whose header says that it is a square of this side."""
    header = b"IHDR" + struct.pack(">II", side, side) + PICTURES["red"][24:29]
    return PICTURES["red"][:12] + header + struct.pack(">I", zlib.crc32(header)) + PICTURES["red"][33:]


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"", "is broken"),
        (claiming(10_000), "is too large: .*80,000,000 pixels"),
        (claiming(100_000), "is too large: .*80,000,000 pixels"),
        (encoded(row_of(np.uint8, 1), "TIFF", save_all=True, append_images=[row_of(np.uint8, 2)]), "has several pages"),
        (encoded(row_of(np.uint8, 1), "EPS"), "is broken, or is in none of the formats"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
    ids=["empty", "large", "huge", "pages", "EPS", "pointer"],
)
def test_a_bad_file_is_refused_by_its_header(folder, content, error):
    (folder / "red.png").write_bytes(content)
    with pytest.raises(BadInput, match=f"line 1: the image {folder}/red.png {error}"):
        examples_in(write(folder / "a.jsonl", QA | {"image": "red.png"}))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_truncated_or_missing_file_is_named_when_it_is_decoded(tmp_path, kind):
    with pytest.raises(ValueError, match=f"the image {tmp_path}/image is missing"):
        decode_image(tmp_path / "image")
    with pytest.raises(ValueError, match=f"the image {tmp_path}/image is broken: .*truncated"):
        decoded(tmp_path, encoded(Image.frombytes("L", (64, 64), os.urandom(4096)), kind)[:-500])
