"""The tutorial's own commands, run from a wheel that is installed outside the checkout."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.cases import ROOT, WHOLE_MATRIX

TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()
# The tutorial's own run takes minutes, so only WHOLE_MATRIX checks the figures that it ends with.
SHORTER = "" if WHOLE_MATRIX else "train.steps=12 optimizer.lr=1e-3 output.prompts=0"


def blocks(kind):
    return re.findall(rf"```{kind}\n(.*?)```", TUTORIAL, re.DOTALL)


@pytest.fixture
def shell(tmp_path):
    """In place of the tutorial's install, the wheel goes beside this environment's packages, and before them."""
    installed, pip = tmp_path / "installed", [sys.executable, "-m", "pip"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("shardfit-*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", installed, wheel], check=True, capture_output=True)
    path = os.pathsep.join([str(installed / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(installed), "CUDA_VISIBLE_DEVICES": ""}
    (folder := tmp_path / "work").mkdir()

    def run(script):
        with (tmp_path / "out").open("w+") as out, (tmp_path / "err").open("w+") as err:
            options = {"cwd": folder, "env": environment, "stdout": out, "stderr": err, "start_new_session": True}
            process = subprocess.Popen(["bash", "-e", "-c", script], **options)
            try:
                code = process.wait(3000)
            finally:
                with suppress(ProcessLookupError):  # A server that it has left behind.
                    os.killpg(process.pid, signal.SIGKILL)
        return code, (tmp_path / "out").read_text(), (tmp_path / "err").read_text()

    assert run("python -c 'import launcher; print(launcher.__file__)'")[1].startswith(str(installed))
    return run


@pytest.mark.slow
def test_a_spreadsheet_becomes_a_served_model_that_beats_its_base(shell):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    printed = ""
    for block in blocks("sh"):
        script = block.replace("8000", str(port)).replace("output.dir=run", f"output.dir=run {SHORTER}")
        code, out, err = shell(script)
        assert code == 0, block + err
        printed += out

    asked, shown = blocks("console")[0].splitlines()
    code, _, err = shell(asked.removeprefix("$ "))
    assert code == 2 and err.strip().endswith(shown.partition("... ")[2])

    (expected,) = blocks("text")
    assert expected.splitlines()[-1] in printed
    base, tuned = map(float, re.search(r"Loss +(\S+) +(\S+)", printed).groups())
    shown_base, shown_tuned = map(float, re.search(r"Loss +(\S+) +(\S+)", expected).groups())
    assert base == pytest.approx(shown_base, abs=0.01)
    assert SHORTER or tuned == pytest.approx(shown_tuned, abs=0.01)
    assert "Tuned: Thanks for asking!" in printed and "Base:  Thanks" not in printed
    served = json.loads(out[out.index("{") : out.rindex("}") + 1])["choices"][0]
    assert served["message"]["content"].startswith("Thanks for asking!") and served["finish_reason"] == "stop"
