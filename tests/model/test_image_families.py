"""Image-text families that need something unusual of the probe or of the image budget."""

import pytest

import launcher
from launcher.data.images.budget import limit_image_tokens
from launcher.model.probing import find_traits
from launcher.model.probing.images import find_image_traits
from launcher.model.source import ModelSource
from launcher.model.vision.loading import load_processor
from scripts.benchmarks.plain_images import DATA_FILE
from scripts.benchmarks.tiny_exceptions import IMAGE_CONFIGS
from scripts.benchmarks.tiny_image_models import save_tiny_image_model

pytestmark = pytest.mark.torchvision


def opened(model_type, folder):
    save_tiny_image_model(model_type, folder)
    source = ModelSource.open(str(folder), None, False)
    return source.config(), load_processor(source, source.tokenizer(None))


def probed(model_type, folder):
    config, processor = opened(model_type, folder)
    return find_image_traits(config, False, find_traits(config, False), processor)


def test_a_processor_that_returns_pixels_in_bf16_is_accepted(tmp_path):
    assert probed("llama4", tmp_path).most_image_tokens is None


def test_a_processor_that_treats_a_second_image_differently_is_refused(tmp_path):
    with pytest.raises(launcher.Refusal, match="depend on the rest of the example"):
        probed("llava_onevision", tmp_path)


def test_a_model_whose_images_see_past_its_window_is_limited_to_that_window(tmp_path):
    assert probed("gemma4_unified", tmp_path).most_image_tokens == 72


def test_an_image_over_that_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(IMAGE_CONFIGS["gemma4_unified"], "text_config", {"sliding_window": 40})
    save_tiny_image_model("gemma4_unified", tmp_path)
    with pytest.raises(launcher.BadInput, match=r"sliding window of 40\. Set data\.image_tokens=40"):
        launcher.plan(None, [f"model.name={tmp_path}", f"data.path={tmp_path / DATA_FILE}"], cpu_ranks=1)


@pytest.mark.parametrize("model_type", ["glm4v", "hy_v4_vl", "lfm2_vl"])
def test_a_large_image_costs_most_of_the_budget(model_type, tmp_path):
    _, processor = opened(model_type, tmp_path)
    if model_type != "lfm2_vl":
        processor.use_settings(processor.settings | {"size": {"shortest_edge": 2**10, "longest_edge": 2**24}})
    budget = 7 if model_type == "lfm2_vl" else 100
    limit_image_tokens(processor, budget)
    assert 0.55 * budget < processor.expansion(1200, 1200).image_tokens <= budget
