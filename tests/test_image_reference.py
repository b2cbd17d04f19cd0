"""The reference for training on images, checked by itself. A reference that ignored pixels would prove nothing."""

import re

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from launcher.parallel.sequence_shards import contiguous_shards
from tests.support import image_data, images, pairs, reference, tiny
from tests.support.image_families import FAMILIES
from tests.support.outcomes import LEARNING_RATE, Case, Inputs, movement_error


def families(*names):
    """Run a test on each of these families. Only Gemma 3 is in the default tier."""
    marks = {name: pytest.mark.torchvision if FAMILIES[name].needs_torchvision else pytest.mark.slow for name in names}
    marked = [pytest.param(name, marks=() if name == "gemma3" else marks[name]) for name in names]
    return pytest.mark.parametrize("family", marked)


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    inputs = Inputs(tmp_path_factory.mktemp("inputs"))

    def prepared(family, overrides="", **settings):
        case = Case(2, overrides, family, images=True, **settings)
        return inputs.prepare(case, tmp_path_factory.mktemp("case"))[0]

    return prepared


def has_image(document):
    return "pixel_values" in document["image_inputs"]


def train(model, steps):
    reference.train(model, steps, torch.optim.SGD(model.parameters(), LEARNING_RATE))
    return reference.trainable(model)


@families(*FAMILIES)
def test_the_loss_depends_on_every_image(prepare, family):
    outcome = prepare(family)
    model, folder = outcome.start(), outcome.run.parent
    processor, record = images.load_processor(outcome.model), tiny.read_jsonl(folder / "data.jsonl")[0]
    losses = [reference.mean_loss(model, [image_data.document(processor, record, folder)]).item()]
    for name in record["images"]:
        image_data.noise(Image.open(folder / name).size).save(folder / name)
        losses.append(reference.mean_loss(model, [image_data.document(processor, record, folder)]).item())
    assert len(losses) == 3
    assert min(abs(losses[1] - losses[0]), abs(losses[2] - losses[1])) > 1e-4


@families(*FAMILIES)
@pytest.mark.parametrize("packing", [False, True])
def test_the_second_step_has_no_image_and_the_third_has_one_at_its_middle(prepare, family, packing):
    outcome = prepare(family, packing=packing)
    steps = outcome.steps()
    assert [sum(map(has_image, step)) for step in steps] == [5 if packing else 3, 0, 1]
    cut = contiguous_shards([len(document["input_ids"]) for document in steps[2]], 2)[1][0]
    image_token = images.image_config(family).image_token_id
    assert steps[2][cut.document]["input_ids"][cut.start - 1 : cut.start + 1] == [image_token] * 2


@families("gemma3", "qwen3_vl", "gemma4", "mistral3", "smolvlm")
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("vision", ["frozen", "projector", "all"])
def test_method_vision_decides_what_moves(prepare, family, method, vision):
    outcome = prepare(family, f"method.vision={vision}", method=method)
    model = outcome.start()
    before = reference.trainable(model)
    after = train(model, outcome.steps()[:1])
    moved = [name for name in after if not after[name].equal(before[name])]
    outside = [name for name in moved if not images.LANGUAGE_MODEL.search(name)]
    projector = [name for name in outside if images.PROJECTOR.search(name)]
    assert len(moved) > len(outside)
    assert bool(projector) == (vision != "frozen")
    assert (len(outside) > len(projector)) == (vision == "all")
    if method == "lora":
        assert all(re.search("modules_to_save" if name in projector else "lora_", name) for name in moved)


@families("gemma3", "qwen3_vl", "gemma4", "mistral3", "smolvlm")
@pytest.mark.parametrize("method", ["full", "qlora"])
def test_the_reference_in_bf16_follows_that_in_fp32(prepare, family, method):
    outcome = prepare(family, "train.precision=bf16 method.vision=all", method=method)
    model, steps = outcome.start(), outcome.steps()[:1]
    before = reference.trainable(model)
    rounded = reference.train_in_16_bits(outcome.start(torch.bfloat16), before, steps, LEARNING_RATE)
    assert 0 < movement_error(before, rounded, train(model, steps)) < 0.1


@families("gemma3", "qwen3_vl", "smolvlm")
def test_the_scores_of_a_pair_depend_on_its_image(prepare, family):
    outcome = prepare(family, pairs=pairs.MIXED)
    model = outcome.start()
    before, _ = pairs.log_probs(model, outcome.examples()[0])
    for file in outcome.run.parent.glob("*.png"):
        image_data.noise(Image.open(file).size).save(file)
    after, _ = pairs.log_probs(model, outcome.examples()[0])
    assert all(abs(old - new) > 1e-4 for old, new in zip(before, after, strict=True))


@pytest.mark.torchvision
@pytest.mark.parametrize("family", [name for name in FAMILIES if FAMILIES[name].video_processor])
def test_the_saved_files_load_as_the_whole_processor(prepare, family):
    processor = AutoProcessor.from_pretrained(prepare(family).model)
    assert type(processor).__name__ == FAMILIES[family].processor_class
    assert type(processor.video_processor).__name__ == FAMILIES[family].video_processor["video_processor_type"]
