"""Starting `python -m` programs by forking an interpreter that has already imported torch and transformers.

Those imports are most of what a short run costs. Inside `warm_starts`, `subprocess.Popen` still gives a real child
process with its own streams, signals and exit code, and a launcher among them starts its ranks the same way.
"""

import atexit
import ctypes
import gc
import importlib
import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from unittest.mock import patch

_PRELOADED = (
    "launcher.api",
    "launcher.cli.main",
    "launcher.launch.training_task",
    "launcher.preparation.job",
    "launcher.commands.train",
    "transformers.models.llama.modeling_llama",
)
# The programs that start ranks.
_LAUNCHERS = ("launcher", "torch.distributed.run")
# No library reads these while it is imported. Any other difference in the environment takes another server.
_READ_LATER = re.compile(
    r"(SHARDFIT|TORCHELASTIC|MASTER|ROLE|GROUP|LOCAL|PYTEST|PYTORCH_CUDA|TORCH_NCCL|STAND_IN)_\w+"
    r"|RANK|WORLD_SIZE|OMP_NUM_THREADS|CC|TRITON_CACHE_DIR|(GLOO|NCCL)_SOCKET_IFNAME|TOKENIZERS_PARALLELISM|LLAMA_CPP"
)
_SET_CHILD_SUBREAPER = 36
_fork_exec = subprocess._fork_exec
# The way to each server, by the environment that it imported under.
_servers = {}


@contextmanager
def warm_starts():
    with patch.object(subprocess, "_fork_exec", _start):
        yield


def _is_on_stand_in_cuda(environment):
    return "STAND_IN_LOGS" in environment


def _has_card():
    return importlib.import_module("torch").cuda.is_available()


def _start(*options):
    """Stands in for the call by which `subprocess` makes a process, and returns the new one's id."""
    words, _, _, _, folder, variables, stdin, _, _, stdout, _, stderr, _, _, _, is_new_session = options[:16]
    words = [os.fsdecode(word) for word in words]
    flags = words[1 : words.index("-m")] if "-m" in words else None
    environment = dict(os.fsdecode(pair).split("=", 1) for pair in variables) if variables else dict(os.environ)
    # With a real card, importing starts CUDA, which no fork survives.
    can_fork = _is_on_stand_in_cuda(environment) or (words[0] == sys.executable and not _has_card())
    if flags is None or not set(flags) <= {"-u", "-P"} or not can_fork:
        return _fork_exec(*options)
    request = {
        "flags": flags,
        "arguments": words[len(flags) + 2 :],
        "folder": os.path.abspath(folder or "."),  # noqa: PTH100
        "environment": environment,
        "is_new_session": is_new_session,
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    }
    streams = [own if given == -1 else given for own, given in enumerate((stdin, stdout, stderr))]
    connection = _server_for(words[0], environment)
    # The server's child forks again and exits, and the orphan goes to its nearest ancestor that asks for orphans.
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
    try:
        socket.send_fds(connection, [json.dumps(request).encode()], streams)
        pid, _ = connection.recv(64), connection.recv(64)
    finally:
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 0)
    return int(pid)


def _read_at_import(environment):
    return frozenset((name, value) for name, value in environment.items() if not _READ_LATER.fullmatch(name))


def _server_for(python, environment):
    if (key := _read_at_import(environment)) not in _servers:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in (0, 1, 2)]
        with theirs:
            theirs.set_inheritable(True)
            words = [python, "-P", __file__, str(theirs.fileno())]
            os.posix_spawn(python, words, environment, file_actions=quiet, setsigmask=[])
        _servers[key] = ours
    return _servers[key]


def _serve(connection):
    """Returns only in a new process, with what that is to run. The server ends when its client does."""
    while True:
        message, streams, _, _ = socket.recv_fds(connection, 2**20, 3)
        if not message:
            os._exit(0)
        if (middle := os.fork()) == 0:
            middle = os.getpid()
            if pid := os.fork():
                connection.send(str(pid).encode())
                os._exit(0)
            connection.close()
            while os.getppid() == middle:
                time.sleep(0.001)
            return json.loads(message), streams
        os.waitpid(middle, 0)
        connection.send(b"adopted")
        for stream in streams:
            os.close(stream)


def _run(request, streams):
    module, environment = request["arguments"][0], request["environment"]
    if module in _LAUNCHERS:  # A server for its ranks, from before it has done anything.
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork() == 0:
            ours.close()
            for stream in streams:
                os.close(stream)
            return _run(*_serve(theirs))
        theirs.close()
        _servers[_read_at_import(environment)], subprocess._fork_exec = ours, _start
    if request["is_new_session"]:
        os.setsid()
    for own, stream in enumerate(streams):
        os.dup2(stream, own)
        os.close(stream)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(environment)
    if threads := environment.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))
    if "-P" not in request["flags"]:
        sys.path.insert(0, request["folder"])
    sys.argv = request["arguments"]
    if _is_on_stand_in_cuda(environment):  # No other test shuts CUDA down.
        return runpy.run_module(module, run_name="__main__", alter_sys=True)
    return _run_and_exit_quickly(module)


def _run_and_exit_quickly(module):
    """Run a module as the program, and exit without taking the imported modules apart.

    Taking them apart would copy most of the memory that this process shares with the server. The process still waits
    for its threads, runs its exit handlers and flushes its streams. After an uncaught error it exits in the usual way.
    """
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        code = 0
    except SystemExit as ended:
        if not isinstance(ended.code, int | None):
            raise
        code = ended.code or 0
    threading._shutdown()
    atexit._run_exitfuncs()
    gc.collect()  # This closes the program's files. It skips the server's objects, which are frozen.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _warm_up():
    """Do what nearly every command or rank would otherwise do first: read the defaults, and import a lazy module."""
    compose = importlib.import_module("launcher.recipe.compose")
    compose._hydra_defaults()
    for group in ("method", "strategy"):
        for file in (compose.bundled_folder() / group).glob("*.yaml"):
            compose.group_defaults(group, file.stem)
    with suppress(ModuleNotFoundError):  # Older versions of torch lack it.
        importlib.import_module("torch.nn.modules.linear_cross_entropy")


if __name__ == "__main__":
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    _warm_up()
    if _is_on_stand_in_cuda(os.environ):  # There, importing bitsandbytes starts CUDA.
        importlib.import_module("tests.cuda.stand_in.adjustments")
        importlib.import_module("tests.cuda.stand_in.recording")
    else:
        importlib.import_module("launcher.utils.libraries").load_bitsandbytes()
    gc.freeze()
    gc.enable()
    _run(*_serve(socket.socket(fileno=int(sys.argv[1]))))
