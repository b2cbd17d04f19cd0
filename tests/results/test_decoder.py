"""A reply in a batch equals transformers' reply to that prompt alone, and a sample does not depend on its batch."""

import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import launcher
from launcher import RunFailed
from launcher.model.cache_size import CacheSize
from launcher.model.source import ModelSource
from launcher.model.spec import ModelSpec
from launcher.results.exporting.serving import Serving
from launcher.results.generation import batch
from launcher.results.generation.choosing import choose_tokens
from launcher.results.generation.decoder import Decoder
from launcher.results.generation.decoding import Decoding, EncodedPrompt
from tests.support import reference, tiny
from tests.support.cases import in_whole_matrix

# Many stop tokens make the replies end at different times.
STOPS = list(range(2, tiny.VOCABULARY, 12))
LENGTHS = [1, 2, 3, 5, 5, 6, 8, 9, 13, 14, 20, 21, 33, 40]
PROMPTS = [EncodedPrompt(random.Random(seed).choices(range(3, 90), k=length)) for seed, length in enumerate(LENGTHS)]
GREEDY = Decoding(max_new_tokens=14)
EVERYDAY = ["llama", "gemma3", "qwen3_5", "bloom"]
SLOW = ["gpt2", "gpt-oss", "deepseek", "nemotron_h", "falcon_h1", "lfm2", "gemma4-small", "mamba"]


def loaded(folder, architecture, settings=None, **changes):
    """Returns the stock model, and a function that makes a decoder with room for some number of rows."""
    tiny.save_model(folder, architecture, **changes)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS} | (settings or {})))
    recipe = launcher.load_recipe(
        None, [f"model.name={folder}", "method=qlora" if "stored" in architecture else "method=full"]
    )
    spec = ModelSpec.of(recipe, ModelSource.open(str(folder), None, False))
    model = reference.load(folder).eval()
    serving = Serving.of(spec, recipe.data, has_conversations=False)
    row_bytes = CacheSize.of(model, spec.traits, torch.float32).row_bytes(max(LENGTHS) + GREEDY.max_new_tokens)
    return model, lambda rows: Decoder(model, spec.traits, serving, rows * row_bytes)


def alone(model, prompt):
    ids = torch.tensor([prompt.ids])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=14)
    return output[0, ids.shape[1] :].tolist()


def together(decoder, prompts, decoding=GREEDY):
    return [reply.tokens for _, reply in sorted(decoder.replies(prompts, decoding), key=lambda pair: pair[0])]


def forward_shapes(model):
    shapes = []
    model.register_forward_pre_hook(lambda *call: shapes.append(call[2]["input_ids"].shape), with_kwargs=True)
    return shapes


@pytest.mark.parametrize(
    "architecture",
    [
        *EVERYDAY,
        *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW),
        *in_whole_matrix(*sorted({*tiny.ARCHITECTURES, *tiny.IMAGE_TEXT} - {*EVERYDAY, *SLOW, "deep"})),
    ],
)
def test_greedy_replies_equal_transformers_one_at_a_time(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "_SPARE_TOKENS", 5)
    model, decoder = loaded(tmp_path, architecture)
    expected = [alone(model, prompt) for prompt in PROMPTS]
    assert together(decoder(rows=16), PROMPTS) == expected
    assert together(decoder(rows=3), PROMPTS) == expected


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({"repetition_penalty": 1.7, "suppress_tokens": [5, 6], "use_cache": False}, {}),
        ({"no_repeat_ngram_size": 2, "min_new_tokens": 4}, {}),
        ({}, {"max_position_embeddings": 24, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}}),
    ],
)
def test_settings_that_read_a_whole_row_do_not_see_its_batch(settings, changes, tmp_path):
    _, decoder = loaded(tmp_path, "mistral", settings, **changes)
    expected = [alone(reference.load(tmp_path).eval(), prompt) for prompt in PROMPTS[:12]]
    assert together(decoder(rows=16), PROMPTS[:12]) == expected


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_a_sample_depends_on_its_prompt_and_seed_and_not_on_its_batch(architecture, tmp_path):
    _, decoder = loaded(tmp_path, architecture)
    sampling = Decoding(max_new_tokens=14, temperature=1.5, top_p=0.9)
    expected = [together(decoder(rows=1), [prompt], sampling)[0] for prompt in PROMPTS]
    assert together(decoder(rows=16), PROMPTS[::-1], sampling) == expected[::-1]
    assert together(decoder(rows=3), PROMPTS * 2, sampling) == expected * 2
    assert together(decoder(rows=16), PROMPTS, replace(sampling, seed=1)) != expected
    assert together(decoder(rows=16), [replace(prompt, sample=1) for prompt in PROMPTS], sampling) != expected


def test_a_prompt_is_computed_once_and_ended_rows_make_room(tmp_path):
    model, decoder = loaded(tmp_path, "llama")
    shapes = forward_shapes(model)
    samples = [replace(prompt, sample=number) for prompt in PROMPTS[-2:] for number in range(8)]
    replies = together(decoder(rows=10), samples, Decoding(max_new_tokens=14, temperature=2))
    steps = [rows for rows, tokens in shapes if tokens == 1]
    assert shapes[0] == (2, 40)
    assert max(steps) <= 11
    assert sum(steps) <= 1.25 * sum(map(len, replies))


@pytest.mark.parametrize("top_p", [1, 0.7])
def test_samples_follow_the_softmax(top_p):
    logits = torch.tensor([2.0, 0, 1, -torch.inf, 3, 0.5, 2.5, -1, 1.5, 0, 2.2])
    expected = (logits / 2).softmax(0)
    if top_p < 1:
        expected *= torch.tensor([expected[expected > share].sum() < top_p for share in expected])
        expected /= expected.sum()
    sources = [np.random.default_rng(0)] * 20_000
    counts = Counter(choose_tokens(logits.expand(20_000, -1), Decoding(temperature=2, top_p=top_p), sources))
    assert set(counts) == set(expected.nonzero()[:, 0].tolist())
    assert [counts[token] / 20_000 for token in range(11)] == pytest.approx(expected.tolist(), abs=0.01)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_plan_knows_whether_transformers_copies_the_keys_for_each_query_head(attention, tmp_path, monkeypatch):
    """`CacheSize` finds this out from names that are private to transformers."""
    tiny.save_model(tmp_path, "llama", num_attention_heads=8, num_key_value_heads=2)
    recipe = launcher.load_recipe(None, [f"model.name={tmp_path}", "method=full"])
    traits = ModelSpec.of(recipe, ModelSource.open(str(tmp_path), None, False)).traits
    model = reference.load(tmp_path).eval()
    model.set_attn_implementation(attention)
    padded = {"input_ids": torch.ones(2, 4, dtype=torch.long), "attention_mask": torch.tensor([[0, 1, 1, 1]] * 2)}
    sdpa, key_heads = torch.nn.functional.scaled_dot_product_attention, []

    def noting_heads(query, key, *others, **options):
        key_heads.append(key.shape[1])
        return sdpa(query, key, *others, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting_heads)
    model.generate(**padded, do_sample=False, min_new_tokens=2, max_new_tokens=2)
    size = CacheSize.of(model, traits, torch.float32)
    assert size.always_masks == (not key_heads) == (attention == "eager")
    assert size.layer_copies == (2 if key_heads[-1:] == [2] else 4)


def test_logits_that_are_not_finite_are_an_error_and_not_a_reply():
    with pytest.raises(RunFailed, match="not finite"):
        choose_tokens(torch.tensor([[0.0, 1], [torch.nan, 1]]), GREEDY, [])
