"""What is done with a model after training on images equals plain transformers with the result's own processor."""

import json
import os
import pty
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file

import launcher
from launcher import BadInput, RunFailed
from launcher.model.result_record import read_result_record
from launcher.results.generation.placement import Copy
from launcher.results.generation.responder import Responder
from tests.support import image_data, images, pairs, reference, results, tiny
from tests.support.cases import in_whole_matrix
from tests.support.fork_server import warm_starts
from tests.support.image_results import CHATS, NEW_TOKENS, greedy, loss_of, run_card, train, turn, write_inputs

pytestmark = pytest.mark.slow
ASKING = {"max_new_tokens": NEW_TOKENS, "cpu_ranks": 1}


@pytest.fixture(autouse=True, scope="module")
def _warm():
    with warm_starts():
        yield


@pytest.fixture(scope="module")
def qwen(_warm, tmp_path_factory):
    """The inputs, and in `run` an adapter with a projector, LoRA on the tower, a budget and a system prompt."""
    folder = write_inputs(tmp_path_factory.mktemp("qwen"), "qwen3_vl")
    overrides = ["method=lora", "method.vision=all", "method.targets=[q_proj,up_proj]", "data.image_tokens=12"]
    overrides += ["data.system_prompt=Look.", "output.save_every=1", "output.keep=2", "output.prompts=3"]
    train(folder, "run", f"model.name={folder / 'base'}", *overrides)
    return folder


def adapted(folder, run="run", **options):
    return reference.load(folder / "base", folder / run / "model", **options)


def image_tokens(result):
    processor = images.load_processor(result)
    ids = processor(images=[[image_data.noise((64, 64))]], text=[processor.image_token])["input_ids"][0]
    return list(ids).count(processor.image_token_id)


def evaluated(place, file, *overrides, **options):
    return launcher.evaluate(place, [f"data.path={file}", *overrides], cpu_ranks=1, **options)


def test_replies_equal_transformers_for_a_run_and_its_merged_export(qwen, tmp_path):
    wide, large, result = qwen / "wide.png", qwen / "large.png", qwen / "run" / "model"
    asked = {"What?": [large, wide, "What?"], "a<image>b<image>": ["a", large, "b", wide]}
    for place in (qwen / "run", launcher.export(qwen / "run", tmp_path / "merged", merge=True)):
        replies = launcher.generate(place, list(asked), images=[large, str(wide)], base=True, **ASKING)
        for reply, parts in zip(replies, asked.values(), strict=True):
            assert reply["tokens"] == greedy(adapted(qwen), result, parts)
            assert reply["base_tokens"] == greedy(reference.load(qwen / "base"), result, parts)
            assert reply["images"] == [str(large), str(wide)]
        assert [reply["prompt"] for reply in replies] == ["<image><image>What?", "a<image>b<image>"]


def test_the_model_gets_the_tokens_and_pixels_of_training(qwen, tmp_path, monkeypatch):
    upright = image_data.noise((24, 12))
    stored = upright.convert("RGBA")
    stored.paste((0, 0, 0, 0), (0, 0, 8, 12))
    upright.paste("white", (0, 0, 8, 12))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    seen, answer = [], Responder.answer
    monkeypatch.setattr(Responder, "answer", lambda self, *args: seen.extend(args[0]) or answer(self, *args))

    launcher.generate(qwen / "run", ["Hi", "Say <|im_end|>."], images=tmp_path / "turned.png", **ASKING)
    content = [{"type": "image", "image": upright}, {"type": "text", "text": "Hi"}]
    expected = images.load_processor(qwen / "run" / "model").apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True, return_dict=True
    )
    assert seen[0].ids == list(expected["input_ids"][0])
    assert torch.equal(seen[0].image_inputs()["pixel_values"], torch.as_tensor(expected["pixel_values"]))
    # A turn marker in the prompt is spelt out, a token for each character.
    assert len(seen[1].ids) - len(seen[0].ids) == len("Say <|im_end|>.") - len("Hi")


@pytest.mark.parametrize(
    ("family", "ranks"),
    [("gemma3", 2), *in_whole_matrix(*((family, 1) for family in ("qwen3_5", "gemma4", "qwen2_5_vl")))],
)
def test_batches_of_prompts_with_images_equal_transformers_one_at_a_time(family, ranks, tmp_path):
    base = write_inputs(tmp_path, family) / "base"
    asked = [["large.png", "What?"], ["No image, but long."], ["wide.png", "tall.png", "b"], ["tall.png", "c"]] * 2
    rows = [{"question": parts[-1] + "!" * (n // 4), "images": parts[:-1]} for n, parts in enumerate(asked)]
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    replies = launcher.generate(base, file, max_new_tokens=NEW_TOKENS, cpu_ranks=ranks)
    model = reference.load(base)
    for reply, row in zip(replies, rows, strict=True):
        assert reply["tokens"] == greedy(model, base, [*(tmp_path / name for name in row["images"]), row["question"]])


def test_a_file_mixes_rows_with_and_without_images(qwen, tmp_path):
    shutil.copy(qwen / "large.png", tmp_path / "a.png")
    image = tmp_path / "a.png"
    inline = [{"role": "user", "content": [{"type": "text", "text": "c"}, {"type": "image", "path": "a.png"}]}]
    rows = [{"question": "a", "image": "a.png"}, {"question": "b"}, {"messages": inline}, {"image": "a.png"}]
    replies = launcher.generate(qwen / "run", tiny.write_jsonl(tmp_path / "rows.jsonl", rows), **ASKING)
    for reply, parts in zip(replies, ([image, "a"], ["b"], ["c", image], [image]), strict=True):
        assert reply["tokens"] == greedy(adapted(qwen), qwen / "run" / "model", parts)


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"question": "a", "image": "gone.png"}, "line 1: the image .*gone.png is missing"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "path": "gone.png"}]}]}, "gone.png is missing"),
        ({"question": "<image><image>", "image": "a.png"}, "line 1: it has 2 placeholders and 1 image"),
    ],
)
def test_a_row_is_never_answered_without_its_image(qwen, tmp_path, row, complaint):
    shutil.copy(qwen / "large.png", tmp_path / "a.png")
    with pytest.raises(BadInput, match=complaint):
        launcher.generate(qwen / "run", tiny.write_jsonl(tmp_path / "rows.jsonl", [row]), **ASKING)


def test_bad_images_and_a_text_only_model_are_refused(qwen, tmp_path):
    with pytest.raises(BadInput, match=r"gone\.png is missing"):
        launcher.generate(qwen / "run", "a", images="gone.png", **ASKING)
    with pytest.raises(BadInput, match="prompt 1: it has 2 placeholders and 1 image"):
        launcher.generate(qwen / "run", "<image><image>", images=qwen / "wide.png", **ASKING)
    with pytest.raises(BadInput, match="plain takes only text"):
        launcher.generate(results.save_base(tmp_path / "plain"), "a", images=qwen / "wide.png", **ASKING)


def test_text_prompts_load_no_tower_and_images_work_on_several_devices(qwen, monkeypatch):
    responders, answer = [], Responder.answer
    monkeypatch.setattr(Responder, "answer", lambda self, *args: responders.append(self) or answer(self, *args))
    (found,) = launcher.generate(qwen / "run", "a", base=True, step=2, **ASKING)
    assert found["tokens"] == greedy(adapted(qwen), qwen / "run" / "model", ["a"])
    assert not [name for name, _ in responders[0]._model.named_parameters() if "visual" in name]

    def one_device_each(model, traits, hardware, *_):
        return [Copy(hardware.devices[: len(traits.layers)], rows=1, cache_bytes=0)]

    monkeypatch.setattr("launcher.results.generation.answering.place_copies", one_device_each)
    (found,) = launcher.generate(qwen / "run", "a", images=qwen / "large.png", max_new_tokens=NEW_TOKENS, cpu_ranks=8)
    assert found["tokens"] == greedy(adapted(qwen), qwen / "run" / "model", [qwen / "large.png", "a"])


def test_each_typed_prompt_gets_the_image(qwen):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"a\nb<image>\n\x04")
    words = ["generate", "run", "--image", "large.png", "--max-new-tokens", str(NEW_TOKENS), "--json"]
    done = subprocess.run([sys.executable, "-m", "launcher", *words], stdin=terminal, capture_output=True, cwd=qwen)
    os.close(keyboard)
    os.close(terminal)
    image = qwen / "large.png"
    expected = [greedy(adapted(qwen), qwen / "run" / "model", parts) for parts in ([image, "a"], ["b", image])]
    assert [reply["tokens"] for reply in json.loads(done.stdout)["replies"]] == expected


def test_the_reports_replies_see_the_images_and_name_them(qwen):
    samples = json.loads((qwen / "run" / "samples.json").read_text())["samples"]
    prompts = ["<image large.png>What?", "a<image wide.png>b<image tall.png>", "No image."]
    assert [sample["prompt"] for sample in samples] == prompts
    (reply,) = launcher.generate(qwen / "run", "What?", images=qwen / "large.png", max_new_tokens=128, cpu_ranks=1)
    assert samples[0]["after"] == reply["reply"]


def test_every_export_keeps_the_budget_and_evaluates_as_transformers_does(qwen, tmp_path):
    chats, result = qwen / "chats.jsonl", qwen / "run" / "model"
    early = launcher.export(qwen / "run", tmp_path / "early", step=1)
    merged = launcher.export(qwen / "run", tmp_path / "merged", merge=True)
    assert [image_tokens(folder) for folder in (qwen / "base", result, early, merged)] == [16, 9, 9, 9]
    assert (read_result_record(merged).images.tokens, read_result_record(merged).images.backend) == (12, "pil")
    before, after = (json.loads((one / "preprocessor_config.json").read_text()) for one in (qwen / "base", merged))
    assert {name for name in after if after[name] != before.get(name)} == {"size"}

    of_base = loss_of(reference.load(qwen / "base"), result, chats)
    last = loss_of(adapted(qwen), result, chats)
    first = loss_of(reference.load(qwen / "base", early), result, chats)
    for place, step, loss in ((qwen / "run", 1, first), (early, None, first), (merged, None, last)):
        scores = evaluated(place, chats, step=step)
        assert (scores["loss"], scores["base_loss"]) == pytest.approx((loss, of_base), abs=1e-5)


def vision_weights(run):
    weights = load_file(run / "model" / "adapter_model.safetensors")
    projector = {key: value for key, value in weights.items() if images.PROJECTOR.search(key)}
    return projector, {key: value for key, value in weights.items() if "visual.blocks" in key}


def are_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize(
    ("vision", "data"), [("all", "chats"), ("projector", "chats"), ("frozen", "chats"), ("frozen", "text")]
)
def test_an_adapter_continues_from_all_that_it_learnt(qwen, vision, data):
    name, chats = f"{vision}-{data}", qwen / "chats.jsonl"
    overrides = [f"model.name={qwen / 'run'}", f"method.vision={vision}", "method.targets=[q_proj,up_proj]"]
    run = train(qwen, name, *overrides, f"data.path={qwen / data}.jsonl")
    earlier = loss_of(adapted(qwen), qwen / "run" / "model", chats)
    assert data == "text" or results.first_loss(run) == pytest.approx(earlier, abs=1e-5)
    is_kept = list(map(are_equal, vision_weights(run), vision_weights(qwen / "run")))
    assert is_kept == [vision == "frozen", vision != "all"]
    assert (image_tokens(run / "model"), read_result_record(run / "model").images.tokens) == (9, 12)
    assert "merge it first" in (run / "model" / "README.md").read_text()

    loss = loss_of(adapted(qwen, name), run / "model", chats)
    scores = evaluated(run, chats)
    assert (scores["loss"], scores["base_loss"]) == pytest.approx((loss, earlier), abs=1e-5)
    merged = launcher.export(run, qwen / f"{name}-merged", merge=True)
    assert loss_of(reference.load(merged), merged, chats) == pytest.approx(loss, abs=1e-5)


def test_a_later_run_can_raise_the_budget(qwen):
    overrides = [f"model.name={qwen / 'run'}", f"data.path={qwen / 'chats.jsonl'}", "data.image_tokens=20"]
    job = results.prepare(*overrides, f"output.dir={qwen / 'raised'}")
    assert image_tokens(job.folder.start.result) == 16


def test_dpo_follows_sft_and_evaluates_against_it(qwen):
    overrides = [f"model.name={qwen / 'run'}", "objective=dpo", "method.vision=projector", "optimizer.lr=0.003"]
    run = train(qwen, "dpo", *overrides, f"data.path={qwen / 'pairs.jsonl'}")
    listed = image_data.read_pairs(qwen / "pairs.jsonl", images.load_processor(run / "model"))

    @torch.no_grad()
    def margin(model, pair):
        documents = [
            {key: pair[f"{side}_{key}"] for key in ("input_ids", "labels", "image_inputs")} for side in pairs.SIDES
        ]
        chosen, rejected = (-reference.mean_loss(model, [one]) * reference.count_targets([one]) for one in documents)
        return chosen - rejected

    margins = torch.stack([margin(adapted(qwen, "dpo"), pair) - margin(adapted(qwen), pair) for pair in listed])
    scores = evaluated(run, qwen / "pairs.jsonl")
    assert scores["loss"] == pytest.approx(-torch.nn.functional.logsigmoid(0.1 * margins).mean().item(), abs=1e-5)
    assert scores["base_loss"] == pytest.approx(results.first_loss(run), abs=1e-5) == 0.693147


def test_a_resume_says_that_images_are_resized_by_another_library(qwen, messages):
    run = train(qwen, "resumed", f"model.name={qwen / 'base'}")
    resuming = ["train.steps=3", f"output.dir={run}"]
    record = results.prepare(*resuming, recipe=run / "recipe.yaml").folder.start.result / "shardfit.json"
    assert "resizing" not in messages.text
    record.write_text(record.read_text().replace('"pil"', '"torchvision"'))
    results.prepare(*resuming, recipe=run / "recipe.yaml")
    assert "resizing its images with torchvision, and goes on with pil" in messages.text


def test_qlora_goes_from_the_projector_to_the_tower_and_its_card_loads_it(tmp_path):
    write_inputs(tmp_path, "gemma3")
    chats, image = tmp_path / "chats.jsonl", tmp_path / "large.png"
    first = train(tmp_path, "first", f"model.name={tmp_path / 'base'}", "method=qlora", "method.vision=projector")
    run = train(tmp_path, "run", f"model.name={first}", "method.vision=all")
    earlier = loss_of(adapted(tmp_path, "first", in_4_bits=True), first / "model", chats)
    assert results.first_loss(run) == pytest.approx(earlier, abs=1e-5)

    card = run_card(run / "model", image)
    scores = evaluated(run, chats)
    assert (scores["loss"], scores["base_loss"]) == pytest.approx(
        (loss_of(card["model"], run / "model", chats), earlier), abs=1e-5
    )
    (reply,) = launcher.generate(run, "What is in this image?", images=image, base=True, **ASKING)
    assert reply["tokens"] == card["output"][0, card["inputs"]["input_ids"].shape[1] :][:NEW_TOKENS].tolist()


@pytest.mark.parametrize(
    ("family", "budget"),
    [
        ("smolvlm", 4),
        ("gemma4", 140),
        ("llava", "auto"),
        *in_whole_matrix(("qwen3_5", 8)),
        pytest.param("mistral3", 9, marks=pytest.mark.torchvision),
    ],
)
def test_the_best_step_of_a_whole_model_in_other_families(tmp_path, family, budget):
    write_inputs(tmp_path, family)
    # The held-out replies share no letter with the trained ones, so they soon become less likely.
    held_out = [row | {"messages": [row["messages"][0], turn("assistant", "QZJ" * 4)]} for row in CHATS]
    chats, image = tiny.write_jsonl(tmp_path / "held_out.jsonl", held_out), tmp_path / "large.png"
    overrides = ["method=full", "method.vision=all", f"data.image_tokens={budget}", "data.system_prompt=Look."]
    overrides += [f"data.eval_path={chats}", "train.eval_every=1", "output.keep_best=true", "data.max_length=512"]
    run = train(tmp_path, "run", f"model.name={tmp_path / 'base'}", *overrides, "train.steps=3")
    result = run / "model"
    losses = [line["eval_loss"] for line in tiny.read_jsonl(run / "metrics.jsonl") if "eval_loss" in line]
    assert min(losses) < losses[-1]
    assert loss_of(reference.load(result), result, chats) == pytest.approx(min(losses), abs=1e-5)
    scores = launcher.evaluate(run, cpu_ranks=1)
    of_base = loss_of(reference.load(tmp_path / "base"), result, chats)
    assert (scores["loss"], scores["base_loss"]) == pytest.approx((min(losses), of_base), abs=1e-5)
    for given in ([image], []):
        (reply,) = launcher.generate(run, "What?", images=given, base=True, **ASKING)
        assert reply["tokens"] == greedy(reference.load(result), result, [*given, "What?"])
        assert reply["base_tokens"] == greedy(reference.load(tmp_path / "base"), result, [*given, "What?"])


# It takes the arguments of llama.cpp's converter, and can convert a vision tower only to f32.
CONVERTER = """
import pathlib, sys
assert "--mmproj" not in sys.argv or sys.argv[-1] == "f32", "this tower is not supported"
pathlib.Path(sys.argv[sys.argv.index("--outfile") + 1]).write_text(str("--mmproj" in sys.argv))
"""


def test_gguf_gets_the_tower_or_says_that_it_lacks_it(qwen, tmp_path, monkeypatch):
    (tmp_path / "gguf-py").mkdir()
    (tmp_path / "convert_hf_to_gguf.py").write_text(CONVERTER)
    monkeypatch.setenv("LLAMA_CPP", str(tmp_path))
    folder = launcher.export(qwen / "run", tmp_path / "both", gguf="f32")
    written = {file.name: file.read_text() for file in folder.glob("*.gguf")}
    assert written == {"model-f32.gguf": "False", "mmproj-f32.gguf": "True"}
    with pytest.raises(RunFailed, match=r"(?s)could not convert its vision tower.*this tower is not supported"):
        launcher.export(qwen / "run", tmp_path / "text", gguf="f16")
