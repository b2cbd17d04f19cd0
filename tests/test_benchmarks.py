"""The benchmarks run, at a size too small for their figures to mean anything."""

import pytest

from scripts.benchmarks.__main__ import BENCHMARKS
from scripts.benchmarks.harness import Bench, CannotRun
from tests.cuda.stand_in import machine
from tests.support.cases import WHOLE_MATRIX

# The others run the same code on other models and settings, or repeat the tests of the stand-in CUDA.
SAMPLE = ("pipeline", "prediction", "experts-lopsided", "data", "trl-chat", "coverage-text")


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"), is_tiny=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARKS if WHOLE_MATRIX else SAMPLE)
def test_it_runs_and_prints_a_figure(name, bench, capsys):
    try:
        BENCHMARKS[name](bench)
    except CannotRun as reason:
        if bench.on_gpus or (name == "cuda" and not machine.is_available()):
            pytest.skip(str(reason))
        raise
    except SystemExit as failure:
        pytest.fail(str(failure))
    assert ("utilisation: " if name == "utilisation" else "  ran ") in capsys.readouterr().out
