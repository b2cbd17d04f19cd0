"""The tutorial's own commands, run from a wheel that is installed outside the checkout."""

import json
import re
import socket

import pytest

from tests.support.cases import WHOLE_MATRIX
from tests.support.tutorials import blocks, shell_with_wheel

PAGE = "tutorial.md"
# The tutorial's own run takes minutes, so only WHOLE_MATRIX checks the figures that it ends with.
SHORTER = "" if WHOLE_MATRIX else "train.steps=12 optimizer.lr=1e-3 output.prompts=0"


@pytest.mark.slow
def test_a_spreadsheet_becomes_a_served_model_that_beats_its_base(tmp_path):
    shell = shell_with_wheel(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    printed = ""
    for block in blocks(PAGE, "sh"):
        script = block.replace("8000", str(port)).replace("output.dir=run", f"output.dir=run {SHORTER}")
        code, out, err = shell(script)
        assert code == 0, block + err
        printed += out

    asked, shown = blocks(PAGE, "console")[0].splitlines()
    code, _, err = shell(asked.removeprefix("$ "))
    assert code == 2 and err.strip().endswith(shown.partition("... ")[2])

    (expected,) = blocks(PAGE, "text")
    assert expected.splitlines()[-1] in printed
    base, tuned = map(float, re.search(r"Loss +(\S+) +(\S+)", printed).groups())
    shown_base, shown_tuned = map(float, re.search(r"Loss +(\S+) +(\S+)", expected).groups())
    assert base == pytest.approx(shown_base, abs=0.01)
    assert SHORTER or tuned == pytest.approx(shown_tuned, abs=0.01)
    assert "Tuned: Thanks for asking!" in printed and "Base:  Thanks" not in printed
    served = json.loads(out[out.index("{") : out.rindex("}") + 1])["choices"][0]
    assert served["message"]["content"].startswith("Thanks for asking!") and served["finish_reason"] == "stop"
