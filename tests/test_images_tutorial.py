"""The tutorial on images, and its published model."""

import csv
import json
import re
import sys
from collections import Counter

import pytest
from PIL import Image
from transformers import AutoProcessor

import launcher
from launcher import api
from tests.support import command, tiny
from tests.support.cases import in_whole_matrix
from tests.support.tutorials import blocks, shell_with_wheel

PAGE = "images-tutorial.md"


def rows_of(folder, table):
    with (folder / "parcels" / f"{table}.csv").open() as file:
        return list(csv.DictReader(file))


def published_processor(**settings):
    try:
        return AutoProcessor.from_pretrained(launcher.load_recipe("quickstart-images").model.name, **settings)
    except OSError:
        pytest.skip("needs the hub")


def test_only_the_pictures_tell_the_answers_and_they_are_the_same_each_time(tmp_path, monkeypatch):
    def drawn():
        assert command.run("draw_parcels.py", program=[sys.executable]).returncode == 0
        return {file.name: file.read_bytes() for file in (tmp_path / "parcels" / "pictures").iterdir()}

    monkeypatch.chdir(tmp_path)
    api.recipes.copy_sample("draw_parcels.py")
    pictures = drawn()
    assert drawn() == pictures and len(set(pictures.values())) == 40
    assert (tmp_path / "parcels" / "train.csv").read_text().startswith(blocks(PAGE, "text")[0])

    train, test, shuffled = (rows_of(tmp_path, table) for table in ("train", "test", "shuffled"))
    assert len({row["question"] for row in train + test + shuffled}) == 1
    for rows, each in ((train, 8), (test, 2), (shuffled, 2)):
        assert list(Counter(row["answer"] for row in rows).values()) == [each] * 4
    right_answers = {row["image"]: row["answer"] for row in test}
    assert not right_answers.keys() & {row["image"] for row in train}
    assert all(row["answer"] != right_answers[row["image"]] for row in shuffled)


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "longest_edge"), [("auto", 2048), (64, 512), *in_whole_matrix((400, 1024))])
def test_the_published_model_passes_the_probe_and_gets_its_processors_ids(tmp_path, budget, longest_edge):
    """Reading data with images runs the probe, which raises a refusal if it fails."""
    processor = published_processor(**{} if budget == "auto" else {"size": {"longest_edge": longest_edge}})
    Image.new("RGB", (640, 480), "red").save(tmp_path / "wide.png")
    Image.new("RGB", (200, 900), "blue").save(tmp_path / "tall.png")
    wide, tall = ({"type": "image", "path": str(tmp_path / name)} for name in ("wide.png", "tall.png"))
    text = {"type": "text", "text": "Which colour?"}
    reply = {"role": "assistant", "content": [{"type": "text", "text": "Red."}]}
    chats = [[{"role": "user", "content": parts}, reply] for parts in ([wide, text], [text, tall, wide], [text])]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in chats))

    settings = [f"data.path={tmp_path / 'chats.jsonl'}", f"data.image_tokens={budget}", "data.max_length=2048"]
    preview = api.preview_data(launcher.load_recipe("quickstart-images", settings), trust_remote_code=False)
    for row, turns in zip(preview.as_token_ids(), chats, strict=True):
        assert row["input_ids"] == processor.apply_chat_template(turns, tokenize=True, return_dict=True)["input_ids"][0]
        assert processor.decode([label for label in row["labels"] if label >= 0]) == " Red.<end_of_utterance>"


@pytest.mark.slow
@pytest.mark.whole_matrix
def test_the_published_model_learns_from_the_pictures_and_its_export_replies_alike(tmp_path):
    published_processor()
    shell, folder = shell_with_wheel(tmp_path), tmp_path / "work"
    printed = ""
    for block in blocks(PAGE, "sh"):
        code, out, err = shell(block)
        print(block, err, out)  # `pytest -s` shows what a reader would see.
        assert code == 0, block + err
        printed += out

    replies, right = {}, {}
    for table in ("test", "shuffled"):
        replies[table] = [one["reply"] for one in json.loads((folder / f"{table}.json").read_text())["replies"]]
        pairs = zip(replies[table], rows_of(folder, table), strict=True)
        right[table] = sum(reply.strip() == row["answer"] for reply, row in pairs)
    assert right["test"] >= 7 and right["shuffled"] <= 1  # A model that ignored the pictures would get 2 of each 8.
    from_plain_transformers = re.findall(r"^pictures/\S+ (.*)", out, re.MULTILINE)
    assert from_plain_transformers == replies["test"]

    base, tuned = map(float, re.search(r"Loss +(\S+) +(\S+)", printed).groups())
    # A model that knew the answers but ignored the pictures would lose ln(4) in each answer's 7 tokens, or 0.198.
    assert tuned < 0.1 and base > 3
    assert tuned == pytest.approx(tiny.read_jsonl(folder / "run" / "metrics.jsonl")[-1]["eval_loss"], abs=1e-4)

    _, judged, counted = blocks(PAGE, "text")
    assert [base, tuned] == pytest.approx(list(map(float, re.search(r"Loss +(\S+) +(\S+)", judged).groups())), abs=0.01)
    assert counted in printed
    assert all(line in printed for line in re.findall(r"^(?:Base|Tuned):.*", judged, re.MULTILINE))
