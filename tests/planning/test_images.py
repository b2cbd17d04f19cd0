"""Plans for images: what they show and assume, their fixes, their disk space, and how they balance the ranks."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

import launcher
from launcher import Refusal
from launcher.data.batches import make_sequences
from launcher.model.source import shipped_shape
from launcher.model.spec import ModelSpec
from launcher.objectives import objective_of
from launcher.reporting.plan import describe_plan
from launcher.training.micro_batching import local_batch
from tests.support import images, reference, tiny
from tests.support.image_data import noise
from tests.support.in_process import prepare
from tests.support.planning import answer, applying, assert_sound


def edit_json(file, change):
    settings = json.loads(file.read_text())
    change(settings)
    file.write_text(json.dumps(settings))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model whose vision tower is far larger than its language model. An image costs up to 1,024 tokens."""
    folder = images.save_image_model(tmp_path_factory.mktemp("model"), "qwen3_vl")
    tower = {"hidden_size": 256, "intermediate_size": 2048, "num_heads": 4}
    edit_json(folder / "config.json", lambda config: config["vision_config"].update(tower))
    edit_json(folder / "preprocessor_config.json", lambda settings: settings["size"].update(longest_edge=1024 * 16))
    config = AutoConfig.from_pretrained(folder)
    reference.auto_class(config).from_config(config).save_pretrained(folder)
    return f"model.name={folder}"


def write_data(folder, rows):
    """A row is the side of its square image, or None, and the length of its reply. 4 × 4 pixels are a token."""
    records = []
    for number, (side, length) in enumerate(rows):
        if side:
            noise((side, side), number).save(folder / f"{number}.png")
        turns = [
            {"role": "user", "content": "<image>?" if side else "?"},
            {"role": "assistant", "content": "a" * length},
        ]
        records.append({"messages": turns, "images": [f"{number}.png"] if side else []})
    return f"data.path={tiny.write_jsonl(folder / 'data.jsonl', records)}"


def fix_of(refusal, key):
    return next(fix for fix in refusal.fixes if fix.overrides and fix.overrides[0].startswith(f"{key}="))


def test_a_plan_shows_the_images_of_the_data_and_the_tower(model, tmp_path):
    data = write_data(tmp_path, [(64, 5), (32, 5), (None, 5)])
    plan = launcher.plan(None, [model, data, "method.vision=projector"], cpu_ranks=1)
    shown = plan.as_json()["images"]
    assert (shown["largest_tokens"], shown["mean_tokens"], shown["vision"]) == (256, 160, "projector")
    assert 0.7 < shown["token_share"] < 0.9
    assert 0 < shown["tower_trainable_parameters"] < shown["tower_parameters"] == shown["tower_weights_bytes"] / 4
    assert "up to 256 tokens each, and 160 on average" in describe_plan(plan)
    assert f"method.vision=projector, {shown['tower_trainable_parameters']:,} of" in describe_plan(plan)


def test_only_a_plan_without_data_says_that_it_assumes_no_images(model, tmp_path):
    text_alone = write_data(tmp_path, [(None, 5)])
    plans = [launcher.plan(None, [model, *more], cpu_ranks=1) for more in ([], [text_alone], ["data.image_tokens=64"])]
    assert ["the data has no images" in describe_plan(plan) for plan in plans] == [True, False, False]
    assert [plan.as_json()["images"] is None for plan in plans] == [True, True, False]


@pytest.mark.parametrize("vision", ["frozen", "projector", "all"])
def test_a_result_has_the_whole_tower_and_a_checkpoint_has_what_trains(model, vision):
    plan = answer(None, [model, "method=full", f"method.vision={vision}", "data.image_tokens=64"], cpu_ranks=1)
    stored = images.freeze_vision(reference.load(model.removeprefix("model.name=")), vision)
    assert {use.what: use.bytes for use in plan.disk} == {
        # A checkpoint has the weights and AdamW's two moments, all in fp32.
        "3 checkpoints": 3 * 12 * stored.num_parameters(only_trainable=True),
        "the result": 4 * stored.num_parameters(),
    }


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), ("pipeline strategy.stages=2", 4)])
def test_data_parallel_ranks_get_equal_shares_of_a_steps_images(model, tmp_path, monkeypatch, strategy, ranks):
    """The rows get shorter, so by their lengths alone the first and the last would go to one rank."""
    data = write_data(tmp_path, [(32, 14), (None, 78), (None, 76), (32, 8)]).removeprefix("data.path=")
    settings = [*f"strategy={strategy}".split(), "data.packing=false", "train.batch_size=4", "train.micro_batch_size=1"]
    job = prepare(model.removeprefix("model.name="), data, *settings, f"output.dir={tmp_path / 'run'}", ranks=ranks)
    sequences, _ = make_sequences(job.corpus, None, job.recipe)
    maker = SimpleNamespace(make=lambda corpus, documents: SimpleNamespace(replies=None))

    def image_tokens_by_rank(plan):
        engine = SimpleNamespace(setup=SimpleNamespace(plan=plan), training_model=job.spec)
        for rank in range(0, ranks, plan.layout.pipeline):
            monkeypatch.setattr("torch.distributed.get_rank", lambda rank=rank: rank)
            own = local_batch(sequences, sequences.sequences, engine, objective_of(job.recipe), maker, None)
            yield sum(map(sequences.image_tokens, own.documents))

    assert list(image_tokens_by_rank(job.plan)) == [64, 64]
    assert list(image_tokens_by_rank(replace(job.plan, image_token_cost=0))) == [128, 0]


@pytest.mark.slow
def test_a_refusal_offers_the_largest_images_that_fit_the_real_data(model, tmp_path):
    job = [model, write_data(tmp_path, [(128, 5), (100, 9)]), "data.packing=false", "train.batch_size=1"]

    def peak(*more):
        return launcher.plan(None, [*job, *more], cpu_ranks=1).tightest.peak_bytes

    flags = {"cpu_ranks": 1, "memory_limit": (peak("data.image_tokens=256") + peak("data.image_tokens=512")) // 2}
    with pytest.raises(Refusal) as raised:
        launcher.plan(None, job, **flags)
    fix = fix_of(raised.value, "data.image_tokens")
    assert (fix.overrides, fix.changes_result) == (("data.image_tokens=256",), True)
    assert fix.peak_bytes == pytest.approx(peak(*fix.overrides), rel=0.05)


@pytest.mark.slow
def test_without_data_a_fix_still_has_room_for_images_and_keeps_what_trains(model):
    job = [model, "method=full", "method.vision=all", "data.max_length=256", "train.batch_size=1"]
    adapted = answer(None, [*job, "method=lora"], cpu_ranks=1)
    flags = {"cpu_ranks": 1, "memory_limit": adapted.tightest.peak_bytes + 2**20}
    refusal = answer(None, job, **flags)
    assert applying(fix_of(refusal, "method"), None, job, **flags).images.vision == "all"

    flags["memory_limit"] = answer(None, [*job, "method.vision=projector"], cpu_ranks=1).tightest.peak_bytes * 9 // 10
    fix = fix_of(answer(None, job, **flags), "method.vision")
    with_images = applying(fix, None, [*job, "data.image_tokens=1024"], **flags)
    assert fix.overrides[0] == "method.vision=frozen"
    assert fix.peak_bytes == assert_sound(with_images).tightest.peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parameters", "tokens"),
    [
        ("Qwen/Qwen3-VL-8B-Instruct", 8_767_123_696, 1024),
        ("Qwen/Qwen3.5-9B", 9_409_813_744, 1024),
        ("google/gemma-3-27b-it", 27_432_406_640, 256),
    ],
)
def test_a_bundled_shape_has_the_published_size_and_its_image_tokens(name, parameters, tokens):
    spec = ModelSpec.of(launcher.load_recipe(None, [f"model.name={name}"]), shipped_shape(name))
    assert sum(parameter.numel() for parameter in spec.with_vision().meta_model().parameters()) == parameters
    assert spec.processor().expansion(1024, 1024).image_tokens == tokens


@pytest.mark.slow
def test_64k_tokens_of_document_pages_fit_two_a100s_of_40_gb():
    plan = assert_sound(answer("qwen3-vl-8b-pages-64k", [], gpus="2xA100-40GB"))
    assert (plan.longest_row, plan.images.token_share, plan.offload) == (65536, 1, "none")
    assert 2000 < plan.images.largest_tokens <= 2048
    assert not any("Warning" in note for note in plan.notes)
