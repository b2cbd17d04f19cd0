"""The `shardfit` command, run as a user would."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.fork_server import warm_starts

# The installed command starts afresh. `python -m` programs, such as the two below it, start from the fork server.
SHARDFIT = shutil.which("shardfit", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
MODULE = [sys.executable, "-P", "-m", "launcher"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
_NAMING = """
import atexit, sys
from launcher.cli.main import main
atexit.register(lambda: print(sorted({"torch", "transformers"} & sys.modules.keys())))
main()
"""
NAMING_SLOW_IMPORTS = [sys.executable, "-c", _NAMING]


def run(*arguments, program=MODULE, env=None, timeout=900, **options):
    command, environment = [*program, *map(str, arguments)], os.environ | (env or {})
    with warm_starts():
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment, **options)


def start(*arguments, program=MODULE, env=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with warm_starts():
        return psutil.Popen([*program, *map(str, arguments)], text=True, env=os.environ | (env or {}), **pipes)


def ranks_of(job):
    """In order. Each rank leads a session, which the fork server does not."""
    ranks = [child for child in job.children() if os.getsid(child.pid) == child.pid]
    return sorted(ranks, key=lambda rank: (rank.create_time(), rank.pid))


def wait_until(condition, seconds=300, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
