import ctypes
import gc
import logging
import os
import shutil

import pytest
import torch
import transformers
from hypothesis import settings

from tests.support import gpus, suite, tiny
from tests.support.cases import WHOLE_MATRIX, Launches
from tests.support.tokenizer import make_tokenizer

# The trackers' clients stay on this machine.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Several processes share the cores, and a second thread would spin while it waits for one.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A thread of gloo that wakes up would interrupt the thread whose lock it needs, and then spin on that lock. Under
# Linux's batch policy, a thread that wakes up waits for its turn. The tests' child processes inherit the policy.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


def pytest_configure(config):
    suite.register_plugins(config)


def pytest_collection_finish():
    gc.freeze()  # Or every collection would go through all that torch and transformers have imported.


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if WHOLE_MATRIX or not item.get_closest_marker("whole_matrix")]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    os.environ["SHARDFIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["SHARDFIT_RUNS"] = str(tmp_path_factory.mktemp("runs"))
    os.environ["HF_MODULES_CACHE"] = str(tmp_path_factory.mktemp("modules"))


@pytest.fixture(scope="session")
def launches(tmp_path_factory):
    return Launches(tmp_path_factory.mktemp("launches"))


@pytest.fixture(scope="session")
def selected_cases(request):
    return suite.cases_to_run(request.session.items)


@pytest.fixture
def outcome(request, launches, selected_cases, case):
    return launches.outcome(case, beside=request.node.stash.get(suite.BATCH_CASES, selected_cases))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A tiny Llama with a tokenizer."""
    folder = tiny.save_model(tmp_path_factory.mktemp("chat") / "model", "llama")
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def messages(caplog):
    """What the user was told."""
    logger = logging.getLogger("launcher")
    logger.addHandler(caplog.handler)
    logger.setLevel(logging.INFO)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("the real NVML is in use here")
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    library = gpus.build_library(tmp_path_factory.mktemp("nvml"))
    ctypes.CDLL(library)  # Once it is loaded, the binding finds it by name.
    return library


@pytest.fixture
def install_cards(nvml_library, tmp_path, monkeypatch):
    """Gives this process, and those that it starts, the cards described."""
    file = tmp_path / "cards"
    monkeypatch.setenv("STAND_IN_GPUS", str(file))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library.parent))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda *cards: file.write_text("".join(cards))
