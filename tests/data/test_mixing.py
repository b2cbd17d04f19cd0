"""Weights for sources, and the batch size that follows the data."""

from collections import Counter

import pytest
import torch

from launcher import BadInput
from launcher.data.batches import make_sequences
from launcher.data.corpus import load_corpus
from launcher.data.encoding import Encoder
from launcher.data.readers import readers_of
from launcher.recipe.saved import decisive_settings
from tests.support import pairs, reference, tiny
from tests.support.cases import slow_cases
from tests.support.corpora import corpus_of, recipe_with
from tests.support.outcomes import MIXED, Case


def sources(folder, *described):
    """Each is a number of rows and a weight."""
    entries = []
    for at, (rows, weight) in enumerate(described):
        file = tiny.write_jsonl(folder / f"{at}.jsonl", [{"text": f"{at} row {n}"} for n in range(rows)])
        entries.append(f"{{path: {file}, weight: {weight}}}")
    return f"[{', '.join(entries)}]"


def packed(path, *overrides):
    return make_sequences(corpus_of(path, *overrides), None, recipe_with(f"data.path={path}", *overrides))


def test_each_source_gets_its_share_and_no_example_is_lost_or_both_trained_on_and_held_out(tmp_path):
    training, held_out = packed(sources(tmp_path, (200, 0.7), (20, 0.3)), "data.eval_fraction=0.2", "data.max_length=5")
    corpus = training.corpus
    seen = Counter(document for sequence in training.sequences for document in sequence)
    apart = {document for sequence in held_out.sequences for document in sequence}
    assert sorted([*seen, *apart]) == list(range(len(corpus.lengths)))
    times = {(corpus.source_numbers[one], corpus.example_numbers[one], count) for one, count in seen.items()}
    assert len(times) == 220 - len(
        set(corpus.example_numbers[list(apart)])
    )  # So the parts of a text are repeated together.
    large, small = ([count for source, _, count in times if source == number] for number in (0, 1))
    assert set(large) == {1} and max(small) - min(small) <= 1
    assert sum(small) / (sum(small) + sum(large)) == pytest.approx(0.3, abs=0.005)
    for number, own in enumerate(held_out.by_source().values()):
        assert {corpus.source_numbers[document] for sequence in own.sequences for document in sequence} == {number}


def test_only_the_ratio_of_weights_names_a_run():
    def identity(*weights):
        listed = ", ".join(f"{{path: a.csv, weight: {weight}}}" for weight in weights)
        return decisive_settings(recipe_with(f"data.path=[{listed}]"))

    assert identity(7, 3) == identity(0.7, 0.3) != identity(1, 1)
    assert identity("null", "null") == decisive_settings(recipe_with())


def test_weights_that_cannot_be_met_are_refused(tmp_path):
    with pytest.raises(BadInput, match=r"1\.jsonl would be repeated 5,000 times"):
        packed(sources(tmp_path, (50, 1), (1, 100)))
    with pytest.raises(BadInput, match="take no weight"):
        recipe_with("data.eval_path=[{path: a.csv, weight: 2}]")


@slow_cases(
    *(
        Case(
            2, f"strategy={s} data.hold_out=by_seed", batch_size=10, eval_sizes=(30, 12), probe="with_a_weighted_source"
        )
        for s in ("ring", "ddp")
    )
)
def test_a_weighted_run_equals_one_process_and_has_a_loss_for_each_source(outcome):
    small, model = tiny.documents(21, 34, seed=2), outcome.start()
    in_turn = [one for pair in zip(tiny.documents(*MIXED), small * 5, strict=True) for one in pair]
    steps = [in_turn[:10], in_turn[10:], in_turn[:10]]
    expected = reference.train(model, steps, torch.optim.SGD(model.parameters(), 0.2))
    assert [line["loss"] for line in outcome.metrics] == pytest.approx([line["loss"] for line in expected], abs=1e-5)
    held_out = tiny.documents(30, 12, seed=1)
    for key, documents in (("/eval.jsonl", held_out), ("/small.jsonl", small), ("", held_out + small)):
        right = reference.mean_loss(model, documents).item()
        assert outcome.metrics[-1][f"eval_loss{key}"] == pytest.approx(right, abs=1e-5)


def test_pairs_are_repeated_whole(tmp_path):
    files = [tiny.write_jsonl(tmp_path / f"{n}.jsonl", pairs.pairs(*pairs.MIXED[:n])) for n in (7, 2)]
    recipe = recipe_with(
        "objective=dpo", "data.packing=false", f"data.path=[{{path: {files[0]}, weight: 1}}, {files[1]}]"
    )
    reader = readers_of(recipe)[0]
    corpus = load_corpus(reader, Encoder(recipe.data, None), tiny.VOCABULARY)
    sequences = make_sequences(corpus, None, recipe)[0].sequences
    assert len(sequences) == 14
    assert all(chosen % 2 == 0 and rejected == chosen + 1 for chosen, rejected in sequences)


@pytest.mark.parametrize(("rows", "batch_size", "steps"), [(3, 4, 1), (72, 4, 18), (300, 8, 38), (3000, 16, 38)])
def test_an_automatic_batch_gives_small_data_many_steps(tmp_path, rows, batch_size, steps):
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": f"row {n:04}"} for n in range(rows)])
    assert packed(file, "train.batch_size=16")[0].steps_per_epoch == 1
    training, _ = packed(file)
    assert (training.batch_size, training.steps_per_epoch) == (batch_size, steps)


def test_an_automatic_batch_leaves_large_data_as_it_was(tmp_path):
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "x" * (n % 20)} for n in range(1, 3000)])
    usual, automatic = (packed(file, "data.max_length=32", *more)[0] for more in (["train.batch_size=16"], []))
    assert (automatic.sequences, automatic.batch_size) == (usual.sequences, 16)
