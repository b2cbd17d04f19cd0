"""Results and bases on the Hub, against a stand-in of its API."""

import json

import pytest

from tests.support import command, results
from tests.support.hub import COMMIT, stand_in_hub

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(here):
    with stand_in_hub() as hub:
        private = {"train.json": b"{}", "notes.txt": b"", "train.sh": b"", "README.md": b"---\nlicense: mit\n---\n"}
        private["LICENSE"] = b"Theirs."
        hub.repositories["team/base"] = {"private": True, "files": results.files_of(here / "base") | private}
        hub.run = lambda *words: command.run(*words, env=hub.environment | {"HF_HUB_CACHE": str(here / "hub")})
        yield hub


def test_an_adapter_goes_to_the_hub_without_its_bases_secrets_and_comes_back_whole(here, hub):
    train = ["train", *results.on_chats(), "--cpu-ranks", 1]
    finished = hub.run(*train, "model.name=team/base", "data.system_prompt=Be brief.", "output.dir=run")
    assert finished.returncode == 0, finished.stderr
    base = dict(hub.repositories["team/base"]["files"])
    refused = hub.run("export", "run", "--push", "team/base", "--replace")
    assert (refused.returncode, "is this run's base" in refused.stderr) == (2, True), refused.stderr
    assert hub.repositories["team/base"]["files"] == base

    hub.repositories["team/open"] = {"private": False, "files": {"LICENSE": b"Ours."}}
    pushed = hub.run("export", "run", "--push", "team/open", "--public")
    assert pushed.returncode == 0 and "data.system_prompt becomes public" in pushed.stderr, pushed.stderr
    files = hub.repositories["team/open"]["files"]
    assert not files.keys() & {"train.json", "notes.txt", "train.sh"} and b"license: mit" in files["README.md"]

    assert files["LICENSE"] == b"Ours." and (here / "run/model/LICENSE").read_bytes() == b"Theirs."

    second = hub.run(*train, "model.adapter=team/open", "output.dir=second")
    assert second.returncode == 0, second.stderr
    assert results.first_loss("second") == pytest.approx(results.reported_loss("run"), abs=1e-5)
    assert json.loads((here / "second/run.json").read_text())["settings"]["model.adapter"] == f"team/open@{COMMIT}"
    replies = [hub.run("generate", place, "hi", "--max-new-tokens", 4, "--json") for place in ("run", "team/open")]
    assert replies[0].stdout == replies[1].stdout and replies[1].returncode == 0, replies[1].stderr


def test_an_outage_is_not_taken_for_a_missing_file(hub):
    hub.failing.add("chat_template.jinja")
    failed = hub.run("data", "model.name=team/base", "data.path=chats.jsonl")
    assert failed.returncode == 2 and "chat_template.jinja of team/base" in failed.stderr, failed.stderr
