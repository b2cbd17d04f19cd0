import ctypes
import logging
import os
import shutil

import pytest
import torch
import transformers
from hypothesis import settings

from tests.support import gpus, tiny
from tests.support.cases import Launches
from tests.support.tokenizer import make_tokenizer

# The trackers' clients stay on this machine.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
os.environ.pop("MLFLOW_TRACKING_URI", None)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "outcome" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
            is_main = item.callspec.params["case"].launch == (2, "cpu", False)
            item.add_marker(pytest.mark.main_launch if is_main else pytest.mark.other_launch)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    os.environ["SHARDFIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["SHARDFIT_RUNS"] = str(tmp_path_factory.mktemp("runs"))
    os.environ["HF_MODULES_CACHE"] = str(tmp_path_factory.mktemp("modules"))


@pytest.fixture(scope="session")
def launches(request, tmp_path_factory):
    selected = [item.callspec.params["case"] for item in request.session.items if "outcome" in item.fixturenames]
    return Launches(tmp_path_factory.mktemp("launches"), selected)


@pytest.fixture
def outcome(launches, case):
    return launches.outcome(case)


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
