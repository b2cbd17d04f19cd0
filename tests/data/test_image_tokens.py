"""Images become the tokens of the model's own processor, and count by their content."""

import os
import shutil
import subprocess
import sys
from functools import cache

import pytest
import torch
from transformers import LlavaModel
from transformers.utils import is_torchvision_available

import launcher
from launcher import BadInput, Refusal, api
from launcher.data.images import prefetching
from launcher.data.images.files import ImageFile
from launcher.utils.digests import file_digest
from tests.support import image_data, images, tiny
from tests.support.image_data import noise
from tests.support.in_process import prepare

IMAGE = {"type": "image"}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda family: images.save_image_model(tmp_path_factory.mktemp(family), family))


def said(text):
    return {"type": "text", "text": text}


def chat(pictures, *turns):
    roles = ["user", "assistant"] * len(turns)
    return {
        "messages": [{"role": role, "content": parts} for role, parts in zip(roles, turns, strict=False)],
        "images": pictures,
    }


def written(folder, *rows):
    """Write the rows beside the pictures a.png and b.png, which have the same size, and the larger big.png."""
    folder.mkdir(exist_ok=True)
    for seed, (name, size) in enumerate({"a": (20, 12), "b": (20, 12), "big": (300, 200)}.items()):
        noise(size, seed).save(folder / f"{name}.png")
    return tiny.write_jsonl(folder / "data.jsonl", rows)


def preview(model, data, *overrides):
    recipe = launcher.load_recipe(None, [f"model.name={model}", f"data.path={data}", *overrides])
    return api.preview_data(recipe, trust_remote_code=False)


AWKWARD = [
    chat(["a.png"], [IMAGE], [said("ab")]),
    chat(["a.png"], [said("cd"), IMAGE], [said("cd")], [said("ef")], [said("cd")]),
    chat(["a.png", "b.png"], [IMAGE, IMAGE, said("\nwhich\n")], [said("this")]),
    chat(["a.png", "b.png"], [said("x\n"), IMAGE, said("\n\ny")], [said("z")], [IMAGE], [said("z")]),
    chat([], [said("none")], [said("here")]),
]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "smolvlm", "llava"])
def test_ids_and_labels_are_the_processors_wherever_the_images_stand(family, model_of, tmp_path):
    data = written(tmp_path, *AWKWARD)
    found = list(preview(model_of(family), data).as_token_ids())
    expected = image_data.read_documents(data, images.load_processor(model_of(family)))
    for row, ours, theirs in zip(AWKWARD, found, expected, strict=True):
        assert (ours["input_ids"], ours["labels"]) == (theirs["input_ids"], theirs["labels"])
        assert ours.get("images", []) == [str(tmp_path / name) for name in row["images"]]


def test_the_data_command_shows_each_image_and_what_images_cost(model_of, tmp_path):
    shown = preview(model_of("gemma3"), written(tmp_path, AWKWARD[1], AWKWARD[4]))
    (_, text), _ = shown.first_documents(2, in_colour=False)
    assert "cd\n\n[image a.png, 20 × 12, 16 tokens]\n\n" in text.plain
    assert "Images: 1, of median 16 and at most 16 tokens" in shown.summary()


@pytest.mark.parametrize(
    ("row", "overrides"),
    [
        (AWKWARD[3], ["data.train_on=all"]),
        ({"text": "one <image> two <image> three", "images": ["a.png", "b.png"]}, []),
    ],
)
def test_no_image_token_is_a_target_and_no_cut_divides_an_image(row, overrides, model_of, tmp_path):
    model, data = model_of("gemma3"), written(tmp_path, row)
    whole = preview(model, data, *overrides).corpus
    first, second = whole.images.placements(0)
    labels = whole.document(0)[:, 1].tolist()
    assert [at for at, label in enumerate(labels) if label < 0] == [
        *range(first.start, first.start + 18),
        *range(second.start, second.start + 18),
    ]
    for limit, length, kept in ((second.stop - 1, second.start, 1), (second.stop, second.stop, 2)):
        cut = preview(model, data, *overrides, f"data.max_length={limit}").corpus
        assert (cut.lengths[0], len(cut.images.placements(0))) == (length, kept)


def test_images_count_by_content_in_the_cache_and_in_the_digest(model_of, tmp_path):
    model, data = model_of("gemma3"), written(tmp_path / "here", AWKWARD[0])
    first = preview(model, data).corpus
    moved = preview(model, shutil.copytree(data.parent, tmp_path / "there") / data.name).corpus
    assert (moved.folder, moved.digest) == (first.folder, first.digest)
    assert moved.images.file(moved.images.placements(0)[0].digest).path == tmp_path / "there" / "a.png"
    shutil.copyfile(data.with_name("b.png"), data.with_name("a.png"))
    changed = preview(model, data).corpus
    assert (changed.document(0) == first.document(0)).all()
    assert changed.digest != first.digest
    assert changed.fingerprint != first.fingerprint


def test_a_pair_shares_its_prompt_only_with_whole_images(model_of, tmp_path):
    """Under the bare template, the last image token predicts a target, and so cannot be shared."""
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text or image_token }}{% endfor %}{% endfor %}"
    (tmp_path / "bare.jinja").write_text(template.replace("image_token", "'<|image_pad|>'"))
    data = written(tmp_path, {"prompt": "look<image>", "chosen": "yes", "rejected": "no", "image": "a.png"})
    model = model_of("qwen3_vl")
    usual = preview(model, data, "objective=dpo").corpus
    assert usual.shared_prefix_lengths[1] > usual.images.placements(1)[0].stop
    assert usual.image_tokens.tolist() == [usual.images.placements(0)[0].image_tokens, 0]
    bare = preview(model, data, "objective=dpo", f"data.chat_template={tmp_path / 'bare.jinja'}").corpus
    assert bare.shared_prefix_lengths[1] == bare.images.placements(1)[0].start


@pytest.mark.parametrize(("family", "budget"), [("qwen3_vl", 6), ("smolvlm", 5), ("gemma3", 20), ("gemma4", 150)])
def test_one_budget_limits_the_images_of_every_family(family, budget, model_of, tmp_path):
    data = written(tmp_path, chat(["big.png"], [IMAGE], [said("ab")]))
    cost = preview(model_of(family), data, f"data.image_tokens={budget}").corpus.image_tokens[0]
    assert budget / 2 < cost <= budget


@pytest.mark.parametrize(
    ("row", "overrides", "message"),
    [
        (AWKWARD[0], ["data.image_tokens=15"], "data.image_tokens=15 is too low.*at least 16"),
        (chat(["a.png"], [IMAGE, said("<start_of_image>")], [said("a")]), [], "line 1: .*where there is no image"),
        (AWKWARD[0], ["data.chat_template=chatml"], "line 1: .*chat template"),
        (AWKWARD[4], ["method.vision=all"], "method.vision=all has nothing to learn from"),
    ],
)
def test_what_cannot_work_is_named(row, overrides, message, model_of, tmp_path):
    with pytest.raises(BadInput, match=message):
        preview(model_of("gemma3"), written(tmp_path, row), *overrides)


def test_a_truncated_image_is_named_before_any_rank_starts(model_of, tmp_path):
    data = written(tmp_path, AWKWARD[0], chat(["big.png"], [IMAGE], [said("ab")]))
    (tmp_path / "big.png").write_bytes((tmp_path / "big.png").read_bytes()[:9000])
    with pytest.raises(BadInput, match=r"line 2: .*big\.png"):
        prepare(model_of("gemma3"), data)


def test_a_text_model_refuses_images_and_method_vision(chat_model, tmp_path):
    with pytest.raises(BadInput, match=r"has images, and .* takes only text.*data\.ignore_columns"):
        preview(chat_model, written(tmp_path, AWKWARD[0]))
    with pytest.raises(BadInput, match=r"no vision tower for method\.vision=projector"):
        preview(chat_model, written(tmp_path, AWKWARD[4]), "method.vision=projector")


@pytest.mark.skipif(is_torchvision_available(), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_names_the_extra(model_of, tmp_path):
    with pytest.raises(Refusal, match=r"needs torchvision.*images"):
        preview(model_of("mistral3"), written(tmp_path, AWKWARD[0]))


def test_a_model_that_the_replay_would_get_wrong_is_refused_by_name(model_of, tmp_path, monkeypatch):
    """This model adds its image vectors to the embeddings, as Molmo does, and does not put them in their place."""
    forward = LlavaModel.forward

    def adding(self, input_ids=None, pixel_values=None, **options):
        embedded = self.get_input_embeddings()(input_ids)
        if pixel_values is not None:
            features = self.get_image_features(pixel_values, return_dict=True).pooler_output
            embedded[input_ids == self.config.image_token_id] += torch.cat(list(features))
        return forward(self, **options | {"inputs_embeds": embedded})

    monkeypatch.setattr(LlavaModel, "forward", adding)
    with pytest.raises(Refusal, match="llava cannot be trained on images, because it does not replace"):
        preview(shutil.copytree(model_of("llava"), tmp_path / "model"), written(tmp_path, AWKWARD[0]))


def test_only_a_few_images_are_decoded_ahead_and_a_changed_file_stops_the_run(model_of, tmp_path, monkeypatch):
    processor = prepare(model_of("gemma3"), written(tmp_path, AWKWARD[0])).spec.processor()
    loader, started = prefetching.ImageLoader(processor), []
    start = loader.start
    monkeypatch.setattr(loader, "start", lambda image: started.append(image) or start(image))
    image = ImageFile(file_digest(tmp_path / "a.png"), tmp_path / "a.png")
    queue = loader.queue()
    queue.expect([image] * 1000)
    for taken in range(1, 4):
        assert queue.take(image)["pixel_values"].ndim == 4
        assert len(started) == taken + prefetching.IMAGES_AHEAD
    with pytest.raises(launcher.RunFailed, match=r"b\.png changed during the run"):
        queue.take(ImageFile("another digest", tmp_path / "b.png"))


def test_a_budget_that_changes_no_setting_has_its_own_cache_entry(model_of, tmp_path):
    """The budget is part of a corpus's digest, which must not depend on what an earlier command left in the cache."""
    data = written(tmp_path, AWKWARD[0])
    auto, limited = (preview(model_of("gemma3"), data, f"data.image_tokens={one}").corpus for one in ("auto", 16))
    assert auto.folder != limited.folder


@pytest.mark.torchvision
def test_images_are_tokenized_in_worker_processes_after_torch_has_used_its_threads(model_of, tmp_path):
    rows = [chat([f"{number}.png"], [IMAGE], [said("ab")]) for number in range(260)]
    data = written(tmp_path, *rows)
    for number in range(260):
        noise((600 + number % 3, 500), number).save(tmp_path / f"{number}.png", "BMP")
    words = ["data", f"model.name={model_of('qwen3_vl')}", f"data.path={data}", "--json"]
    finished = subprocess.run(
        [sys.executable, "-m", "launcher", *words],
        env=os.environ | {"OMP_NUM_THREADS": "2"},
        capture_output=True,
        timeout=120,
    )
    assert len(finished.stdout.splitlines()) == 260, finished.stderr
