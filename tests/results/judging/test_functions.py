"""The user's functions as metrics."""

import asyncio
import functools
import pickle
import sys

import numpy as np
import pytest
import torch

from launcher.errors import BadInput, RunFailed
from launcher.results.generation.decoding import Reply
from launcher.results.judging.metrics import check_questions, load_metrics
from tests.support.tokenizer import chat

ROWS = [{"prompt": f"Q{number}", "answer": number} for number in range(5)]
FILE = """
from __future__ import annotations
import dataclasses
from judged_neighbour import WEIGHT

print("loading")

@dataclasses.dataclass
class Length:
    weight: float

    def __call__(self, completions, **kwargs):
        import judged_late_neighbour
        print("scoring")
        return [self.weight * len(completion) for completion in completions]

length = Length(WEIGHT)
limit = 3

if __name__ == "__main__":
    raise SystemExit("the training script ran")
"""


def scores(spec, questions, text="reply"):
    (metric,) = load_metrics([spec])
    check_questions([metric], questions)
    return metric.score(questions, [Reply(text, [4, 5, 4, 5], False)] * len(questions))


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "judged_neighbour.py").write_text("WEIGHT = 2")
    (tmp_path / "judged_late_neighbour.py").write_text("")
    (tmp_path / "json.py").write_text(FILE)
    return tmp_path / "json.py"


def test_a_function_gets_what_trl_gives(ask):
    calls = []

    def spy(**arguments):
        arguments["log_metric"]("name", 1.0)
        calls.append(arguments)
        return [len(calls)] * len(arguments["prompts"])

    questions = ask([chat("Q", "A") | {"level": 1}, {"prompt": "R", "system": "S", "solution": "B"}])
    assert scores(spy, questions) == [2, 1]
    plain, conversational = calls
    assert (plain["prompts"], plain["completions"], plain["completion_ids"]) == (["R"], ["reply"], [[4, 5, 4, 5]])
    assert (plain["solution"], plain["level"], plain["trainer_state"].global_step) == (["B"], [None], 1)
    assert conversational["prompts"] == [[{"role": "user", "content": "Q"}]]
    assert conversational["completions"] == [[{"role": "assistant", "content": "reply"}]]
    conversational["messages"][0].clear()
    assert questions[0].columns["messages"] == chat("Q", "A")["messages"]
    assert scores(lambda expected: [ord(text) for text in expected], questions) == [ord("A"), ord("B")]


@pytest.mark.slow
def test_trls_own_reward_functions_work_as_they_are(ask):
    rewards = pytest.importorskip("trl.rewards")
    questions = ask([{"prompt": chat("Q")["messages"]}])
    assert scores(rewards.think_format_reward, questions, "<think>a</think>b") == [1]
    assert scores(rewards.think_format_reward, questions, "b") == [0]
    assert scores(rewards.get_soft_overlong_punishment(6, 4), questions) == [-0.5]
    assert scores(rewards.get_repetition_penalty_reward(2), questions) == [pytest.approx(-1 / 3)]


@pytest.mark.parametrize(
    "convert", [list, tuple, iter, np.array, torch.tensor, lambda values: list(torch.tensor(values))]
)
def test_any_sequence_of_numbers_may_be_returned(ask, convert):
    values = scores(lambda answer: convert(answer), ask(ROWS))
    assert values == [0, 1, 2, 3, 4] and {type(value) for value in values} == {float}


def test_an_async_function_keeps_its_loop_and_may_skip_a_row(ask):
    loops = set()

    async def judge(answer, above, **kwargs):
        loops.add(asyncio.get_running_loop())
        return [value > above if value else None for value in answer]

    async def in_a_notebook():
        return scores(functools.partial(judge, above=3), ask(ROWS))

    assert scores(functools.partial(judge, above=1), ask(ROWS)) == [None, 0, 1, 1, 1]
    assert asyncio.run(in_a_notebook()) == [None, 0, 0, 0, 1]
    assert len(loops) == 1


def test_a_file_may_import_its_neighbours_and_have_a_librarys_name(ask, file, capsys, monkeypatch):
    monkeypatch.chdir(file.parent)
    (metric,) = load_metrics(["json.py:length"])
    monkeypatch.chdir("/")
    assert pickle.loads(pickle.dumps(metric)).score(ask(ROWS[:1]), [Reply("abc", [], False)]) == [6]
    assert metric.name == "length" and hasattr(sys.modules["json"], "loads")
    assert capsys.readouterr() == ("", "loading\nscoring\n")
    file.write_text(FILE.replace("(WEIGHT)", "(5)"))
    assert scores(f"{file}:length", ask(ROWS[:1]), "abc") == [15]


def test_a_wrong_file_or_function_is_found_at_once(ask, file):
    for name, error in {
        "lenght": "Did you mean length",
        "Length": "is a class",
        "limit": "should be a function",
    }.items():
        with pytest.raises(BadInput, match=error):
            load_metrics([f"{file}:{name}"])
    with pytest.raises(BadInput, match="No such file"):
        load_metrics([f"{file.with_name('absent.py')}:length"])
    for text, error in {
        "\nimport absent_package": "line 2.*absent_package",
        "def (": "SyntaxError",
        "exit(3)": "3",
    }.items():
        file.write_text(text.replace("exit", "raise SystemExit"))
        with pytest.raises(BadInput, match=f"(?s)failed while it was imported.*{error}"):
            load_metrics([f"{file}:length"])
    with pytest.raises(BadInput, match=r"takes `solution`, and the data has no such column.*'prompt', 'answer'"):
        check_questions(load_metrics([lambda completions, solution, **kwargs: []]), ask(ROWS))


@pytest.mark.parametrize(
    ("returned", "error"),
    [
        (lambda answer: [1 / (value - 3) for value in answer], r"(?s)error on \S+, line 4\..*ZeroDivisionError"),
        (lambda answer: [value == 1 and sys.exit(0) for value in answer], r"(?s)line 2\..*SystemExit"),
        (lambda answer: [value["content"] for value in answer], "each completion is a string"),
        (lambda answer: answer[1:], r"returned 4 values for 5 rows, of which the first is \S+, line 1"),
        (lambda answer: 0.5, "returned 0.5 for 5 rows"),
        (lambda answer: None, "returned None for 5 rows"),
        (lambda answer: [0, 0, float("nan"), 0, 0], r"returned nan for \S+, line 3"),
        (lambda answer: [0, float("inf"), 0, 0, 0], r"returned inf for \S+, line 2"),
        (lambda answer: ["1"] * 5, "returned '1' for"),
    ],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_failure_names_the_function_and_the_row(ask, returned, error, is_async):
    async def later(answer):
        return returned(answer)

    with pytest.raises(RunFailed, match=error) as caught:
        scores(later if is_async else returned, ask(ROWS))
    assert f"the metric {'later' if is_async else '<lambda>'} " in str(caught.value)
