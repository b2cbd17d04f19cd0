import shutil

import pytest

from tests.support import results, tiny
from tests.support.fork_server import warm_starts


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """A base with a template, some conversations and some pairs."""
    folder = tmp_path_factory.mktemp("inputs")
    results.save_base(folder / "base")
    tiny.write_jsonl(folder / "chats.jsonl", results.CHATS)
    tiny.write_jsonl(folder / "pairs.jsonl", results.PAIRS)
    (folder / "own.jinja").write_text(results.OWN_TEMPLATE)
    return folder


@pytest.fixture
def here(inputs, tmp_path, monkeypatch):
    """A working folder with its own copy of the inputs."""
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDFIT_RUNS", str(tmp_path / "runs"))
    with warm_starts():
        yield tmp_path


@pytest.fixture(scope="session")
def first_stage(inputs, tmp_path_factory):
    """A finished run that differs from its base in every way that an adapter has to carry. Copy it to change it."""
    overrides = [
        f"model.name={inputs / 'base'}",
        "method=qlora",
        "method.rank=4",
        "data.chat_template=chatml",
        "data.system_prompt=Be brief.",
        results.CHATML_TOKENS,
        "model.rope_scaling={rope_type:linear,factor:4}",
        f"output.dir={tmp_path_factory.mktemp('first') / 'run'}",
    ]
    with warm_starts():
        return results.train(*overrides, chats=inputs / "chats.jsonl")
