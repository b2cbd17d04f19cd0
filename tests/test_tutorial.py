"""The tutorial's own commands, run from a wheel that is installed outside the checkout."""

import json
import re
import socket

import pytest

from tests.support import tiny
from tests.support.cases import WHOLE_MATRIX
from tests.support.tutorials import blocks, shell_with_wheel

PAGE = "tutorial.md"
# The tutorial's own run takes minutes, so only WHOLE_MATRIX checks the figures that it ends with.
SHORTER = "" if WHOLE_MATRIX else "train.steps=12 optimizer.lr=1e-3 output.prompts=0"
# The sweep is shortened further, and trains a tiny model.
SHORTER_SWEEP = "" if WHOLE_MATRIX else "train.steps=2 data.limit=12 train.max_new_tokens=4 --cpu-ranks 1"


@pytest.mark.slow
def test_a_spreadsheet_becomes_a_served_model_that_beats_its_base_and_a_sweep_finds_a_winner(tmp_path, chat_model):
    shell = shell_with_wheel(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    outputs = []
    for block in blocks(PAGE, "sh"):
        script = block.replace("8000", str(port)).replace("output.dir=run", f"output.dir=run {SHORTER}")
        if SHORTER_SWEEP:
            script = script.replace("=sweep --cpu-ranks 2", f"=sweep model.name={chat_model} {SHORTER_SWEEP}")
        code, out, err = shell(script)
        assert code == 0, block + err
        outputs.append(out)
    printed = "".join(outputs)
    *_, of_the_server, of_the_sweep = outputs

    asked, shown = blocks(PAGE, "console")[0].splitlines()
    code, _, err = shell(asked.removeprefix("$ "))
    assert code == 2 and err.strip().endswith(shown.partition("... ")[2])

    expected, shown_winner = blocks(PAGE, "text")
    assert expected.splitlines()[-1] in printed
    base, tuned = map(float, re.search(r"Loss +(\S+) +(\S+)", printed).groups())
    shown_base, shown_tuned = map(float, re.search(r"Loss +(\S+) +(\S+)", expected).groups())
    assert base == pytest.approx(shown_base, abs=0.01)
    assert SHORTER or tuned == pytest.approx(shown_tuned, abs=0.01)
    assert "Tuned: Thanks for asking!" in printed and "Base:  Thanks" not in printed
    served = json.loads(of_the_server[of_the_server.index("{") : of_the_server.rindex("}") + 1])["choices"][0]
    assert served["message"]["content"].startswith("Thanks for asking!") and served["finish_reason"] == "stop"

    sweep = tmp_path / "work" / "sweep"
    (winner,) = re.findall(r"^Winner .*", of_the_sweep, re.MULTILINE)
    best = {run.name: best_evaluation(run) for run in sweep.glob("optimizer.lr=*")}
    name = max(best, key=best.get)
    assert len(best) == 2 and winner.startswith(
        f"Winner of 2 runs by overlap: {name}, with {best[name][0]:.4f} at step"
    )
    assert winner in (sweep / "report.html").read_text()
    if not SHORTER_SWEEP:
        figures, shown_figures = (list(map(float, re.findall(r"\d+\.\d+", line))) for line in (winner, shown_winner))
        assert name in shown_winner and figures == pytest.approx(shown_figures, abs=0.03)


def best_evaluation(run):
    """Return a run's highest overlap, and then the negated evaluation loss, which settles a tie."""
    lines = tiny.read_jsonl(run / "metrics.jsonl")
    return max((line["eval_overlap"], -line["eval_loss"]) for line in lines if "eval_loss" in line)
