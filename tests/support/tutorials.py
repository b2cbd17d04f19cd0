"""Running a tutorial's commands from a wheel that is installed outside the checkout."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.cases import ROOT


def blocks(page, kind):
    """List the contents of the code blocks of one kind, such as "sh", on a page of the manual."""
    return re.findall(rf"```{kind}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def shell_with_wheel(tmp_path):
    """Return a function that runs a bash script in `tmp_path / "work"`, and returns its exit code, stdout and stderr.

    In place of a tutorial's install, the wheel goes beside this environment's packages, and before them.
    """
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
