"""Intervals and comparisons, against published values, exact probabilities and simulations."""

import itertools
import math

import numpy as np
import pytest

from launcher.results.judging.scores import Scores, compare


def interval(values):
    return Scores({"m": list(values)}).intervals()["m"]


def difference(values, baseline):
    return compare(Scores({"m": list(values)}), Scores({"m": list(baseline)}))["m"]


def paired(wins, losses, ties):
    return difference([1] * wins + [0] * (losses + ties), [0] * wins + [1] * losses + [0] * ties)


@pytest.mark.parametrize(
    ("right", "count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (29, 29, (0.8830, 1))],
)
def test_a_share_has_wilsons_interval(right, count, expected):
    # These examples are from Newcombe (1998), "Two-sided confidence intervals for the single proportion".
    assert interval([1.0] * right + [0.0] * (count - right)) == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(("degrees", "t"), [(1, 12.706), (2, 4.303), (3, 3.182), (4, 2.776), (9, 2.262), (120, 1.980)])
def test_other_values_have_students_interval(degrees, t):
    values = np.arange(degrees + 1) + 0.5
    low, high = interval(values.tolist())
    assert (low + high) / 2 == pytest.approx(values.mean())
    assert (high - low) / 2 / (values.std(ddof=1) / math.sqrt(degrees + 1)) == pytest.approx(t, abs=5e-4)


def test_rows_that_a_metric_skips_do_not_count():
    scores = Scores({"some": [1.0, None, 0.0, 1.0], "one": [None, None, None, 0.5], "none": [None] * 4})
    assert scores.means() == {"some": 2 / 3, "one": 0.5, "none": None}
    assert scores.intervals() == {"some": interval([1, 0, 1]), "one": None, "none": None}
    assert scores.counts() == {"some": 3, "one": 1, "none": 0}
    assert scores.of_question(0) == {"some": 1, "one": None, "none": None}
    found = difference([1, None, 0, 1], [0, 0, None, 1])
    assert (found.mean, found.count, found.verdict) == (0.5, 2, "unclear")
    assert difference([None], [1]).mean is None


def test_a_verdict_on_right_and_wrong_never_claims_more_than_the_exact_test():
    for wins, losses in itertools.product(range(1, 60), range(30)):
        chance = sum(math.comb(wins + losses, count) for count in range(losses + 1)) / 2 ** (wins + losses)
        is_better = paired(wins, losses, ties=5).verdict == "better"
        assert chance <= 0.025 if is_better else chance > 0.02, (wins, losses)
    assert [paired(*counts, 1000).verdict for counts in ((5, 0), (6, 0), (0, 6))] == ["unclear", "better", "worse"]


@pytest.mark.parametrize(("win", "loss"), [(0.05, 0.05), (0.3, 0.05), (0.5, 0.5), (0.9, 0.01), (0.02, 0.2)])
@pytest.mark.parametrize("count", [5, 30])
def test_the_interval_of_a_difference_in_shares_covers_it(win, loss, count):
    covered = 0
    for wins in range(count + 1):
        for losses in range(count + 1 - wins):
            ties = count - wins - losses
            ways = math.comb(count, wins) * math.comb(count - wins, losses)
            low, high = paired(wins, losses, ties).interval
            covered += (low <= win - loss <= high) * ways * win**wins * loss**losses * (1 - win - loss) ** ties
    assert covered >= 0.95


@pytest.mark.parametrize("count", [3, 8, 40])
@pytest.mark.parametrize(
    "draw",
    [
        lambda random, shape: random.normal(size=shape),
        lambda random, shape: random.lognormal(size=shape),
        lambda random, shape: random.integers(0, 2, shape) / 2,
        lambda random, shape: (random.random(shape) < 0.1) * 2.0,
    ],
    ids=["normal", "skewed", "two values", "rare"],
)
@pytest.mark.parametrize("trials", [100, pytest.param(4000, marks=pytest.mark.whole_matrix)])
def test_equal_models_seldom_get_a_verdict(count, draw, trials):
    random = np.random.default_rng(0)
    verdicts = [difference(*draw(random, (2, count)).tolist()).verdict for _ in range(trials)]
    three_deviations = 3 * math.sqrt(0.025 * 0.975 / trials)
    assert max(verdicts.count("better"), verdicts.count("worse")) / trials <= 0.025 + three_deviations


def test_pairing_finds_a_gain_that_the_two_intervals_hide():
    random = np.random.default_rng(0)
    baseline = random.normal(size=200)
    values = baseline + random.normal(0.05, 0.1, size=200)
    assert interval(values.tolist())[0] < interval(baseline.tolist())[1]
    found = difference(values.tolist(), baseline.tolist())
    assert (found.verdict, difference(baseline.tolist(), values.tolist()).verdict) == ("better", "worse")
    assert found.interval == pytest.approx(interval((values - baseline).tolist()), abs=0.001)


def test_few_questions_or_rounding_give_no_verdict():
    assert [difference([0.5] * count, [0.25] * count).verdict for count in (5, 6)] == ["unclear", "better"]
    assert difference([0.1 + 0.2] * 50, [0.3] * 50).verdict == "unclear"
