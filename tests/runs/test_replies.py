"""A run's questions are checked before it begins, and its replies/ folder holds only what it has reached."""

import pytest

from launcher import BadInput
from launcher.data.holding_out import split_documents
from launcher.runs.replies import ReplyFolder
from tests.support import tiny
from tests.support.in_process import prepare
from tests.support.results import CHATS

LINE = {"place": "a", "prompt": "b", "expected": None, "reply": "c", "is_cut": False, "scores": {}}


@pytest.fixture
def begin(chat_model, tmp_path):
    def prepared(*overrides, rows=CHATS, restart=False):
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        settings = ["data.eval_fraction=0.3", f"output.dir={tmp_path / 'run'}", *overrides]
        return prepare(chat_model, data, *settings, restart=restart)

    return prepared


def names_in(folder):
    return sorted(file.name for file in folder.path.iterdir())


def test_resuming_deletes_the_replies_of_later_steps_and_nothing_else(tmp_path):
    folder = ReplyFolder(tmp_path / "replies")
    for step in (0, 2, 4, 10):
        folder.write(step, [LINE])
    (folder.path / ".step-12.jsonl.0123abcd.new").touch()
    folder.of_step(8).write_text('{"prompt": "mine", "reply": "too"}\n')
    folder.rewind(2)
    assert names_in(folder) == ["step-0.jsonl", "step-2.jsonl", "step-8.jsonl"]


def test_a_restart_leaves_no_replies_and_metrics_make_no_other_run(begin):
    first = begin("train.metrics=contains")
    first.folder.replies.write(0, [LINE])
    again = begin("train.metrics=exact_match", "train.max_new_tokens=9", restart=True)
    assert not again.folder.replies.path.exists()
    assert first.settings == again.settings == begin().settings


def test_a_file_of_the_users_is_not_overwritten(begin, tmp_path):
    (tmp_path / "run" / "replies").mkdir(parents=True)
    (tmp_path / "run" / "replies" / "step-0.jsonl").write_text("mine")
    with pytest.raises(BadInput, match=r"would overwrite .*step-0\.jsonl, which no run wrote"):
        begin("train.metrics=contains")
    begin()
    assert (tmp_path / "run" / "replies" / "step-0.jsonl").read_text() == "mine"


def test_the_questions_are_the_held_out_rows(begin):
    rows = [{"prompt": f"q {number}", "completion": f"a {number}", "id": number} for number in range(20)]
    job = begin("train.metrics=number", "data.limit=15", "data.hold_out=by_seed", rows=rows)
    held_out = split_documents(job.corpus, None, job.recipe).held_out
    assert [question.columns["id"] for question in job.questions] == held_out.tolist()
    assert job.plan.sampling.replies == len(held_out) == 4


@pytest.mark.parametrize(
    ("metric", "rows", "message"),
    [
        ("number", CHATS, "the metric number needs an expected answer with a number"),
        (
            "contains",
            [{"text": f"Text {number}."} for number in range(4)],
            "is raw text, and task metrics need a prompt",
        ),
        (f"{__file__}:token_accuracy", CHATS, "objective=sft already reports token_accuracy"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_the_run_begins(begin, tmp_path, metric, rows, message):
    with pytest.raises(BadInput, match=message):
        begin(f"train.metrics={metric}", rows=rows)
    assert not (tmp_path / "run").exists()
