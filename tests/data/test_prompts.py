"""Rows that need only a prompt, their rewards, and the files of their replies."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from launcher import load_recipe
from launcher.data.rollouts import Group, Rollout, RolloutSet, Room
from launcher.errors import BadInput
from launcher.recipe.saved import decisive_settings
from launcher.recipe.trust import check_code_may_run
from launcher.results.generation.decoding import Reply
from launcher.results.judging.reward import Reward
from tests.support import in_process, rollouts, tiny
from tests.support.tokenizer import chat

GRPO = ("objective=grpo", "objective.reward=exact_match", "objective.group_size=3", "objective.max_new_tokens=9")
TURNS = [{"role": "user", "content": "Why?"}]
ROWS = [
    {"prompt": "Why?", "answer": "So."},
    {"question": "Why?", "ground_truth": "So.", "label": False},
    {"prompt": TURNS, "solution": "So."},
    chat("Why?", "So."),
    {"prompt": ""},
    {"prompt": "Why?" * 20, "answer": "So."},
    {"prompt_ids": [5, 6, 7], "answer": "So."},
    {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, -100, 8], "answer": "So."},
]


def prepared(model, folder, rows, *overrides):
    data = tiny.write_jsonl(folder / "data.jsonl", rows)
    return in_process.prepare(model, data, *GRPO, "data.max_length=48", f"output.dir={folder / 'run'}", *overrides)


@pytest.fixture(scope="module")
def job(chat_model, tmp_path_factory):
    return prepared(chat_model, tmp_path_factory.mktemp("prompts"), ROWS)


def ids_of(job):
    return [job.corpus.document(number)[:, 0].tolist() for number in range(len(job.corpus.lengths))]


def test_each_form_gives_the_templates_prompt_and_a_long_or_empty_one_is_dropped(job, chat_model):
    expected = AutoTokenizer.from_pretrained(chat_model).apply_chat_template(TURNS, add_generation_prompt=True)
    assert ids_of(job) == [expected["input_ids"]] * 4 + [[5, 6, 7]] * 2
    assert {number: row.expected["content"] for number, row in job.prompt_rows.items()} == dict.fromkeys(
        [0, 1, 2, 3, 6, 7], "So."
    )
    assert all("ground_truth" in row.columns for row in job.prompt_rows.values())


@pytest.mark.parametrize(
    ("column", "overrides"),
    [("answer", []), ("Ground Truth", []), ("id", []), ("Say", ["data.columns.completion=Say"])],
)
def test_a_row_that_lacks_its_prompt_is_not_asked_its_own_answer(column, overrides, chat_model, tmp_path):
    with pytest.raises(BadInput, match=f"line 2 has no column of prompts, only '{column}'"):
        prepared(chat_model, tmp_path, [{"prompt": "Why?", column: "So."}, {column: "So."}], *overrides)


def test_other_answers_make_another_run(job, chat_model):
    with pytest.raises(BadInput, match="other settings"):
        prepared(chat_model, job.folder.path.parent, [ROWS[0] | {"answer": "Because."}, *ROWS[1:]])


@pytest.mark.parametrize(
    ("row", "overrides", "message"),
    [
        ({"prompt": "Why?"}, [], "exact_match needs an expected answer"),
        ({"prompt": "Why?"}, ["objective.reward=null"], "needs a reward"),
        ({"text": "Why?"}, [], "add data.columns.prompt=text"),
        ({"ask": "Why?", "answer": "So."}, [], "data.columns.prompt=<column>"),
        ({"prompt_ids": [5, 10**6]}, [], "data.jsonl, line 1: prompt_ids holds 1000000"),
        ({"prompt": "Why?" * 20}, [], "no prompt in .* is within data.max_length=48"),
        ({"prompt": "Why?"}, ["train.router_loss=0.1"], "set train.router_loss=0"),
        ({"prompt": "Why?"}, ["objective.reward.json=2"], "Give them all"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(row, overrides, message, chat_model, tmp_path):
    with pytest.raises(BadInput, match=message):
        prepared(chat_model, tmp_path, [row], *overrides)


def test_a_reward_is_a_weighted_sum_of_the_metrics_that_apply(job, tmp_path):
    (tmp_path / "r.py").write_text("def odd(completions):\n    return [None, 3, None][: len(completions)]\n")
    recipe = load_recipe(None, ["model.name=a", GRPO[0], f"objective.reward={{contains:2,{tmp_path}/r.py:odd:-0.5}}"])
    replies = [Reply(text, [3], is_cut=False) for text in ("So.", "So.", "No.")]
    assert Reward(recipe.objective.reward).score([job.prompt_rows[0]] * 3, replies) == [2, 0.5, 0]
    assert Reward({f"{tmp_path}/r.py:odd": 1}).score([job.prompt_rows[0]] * 3, replies) == [None, 3, None]
    assert decisive_settings(recipe)["objective.reward"] == {"contains": 2, "r.py:odd": -0.5}


def test_a_recipe_files_reward_needs_consent(tmp_path):
    (tmp_path / "recipe.yaml").write_text("objective: {name: grpo, reward: {'r.py:odd': 1}}\nmodel: {name: a}\n")
    with pytest.raises(BadInput, match=f"would run the Python code in {tmp_path}/r.py"):
        check_code_may_run(load_recipe(tmp_path / "recipe.yaml"), trust_recipe_code=False)


def test_a_reply_without_a_reward_is_left_out_of_its_group():
    group = Group(0, [Rollout([3], "", reward) for reward in (0, None, 2)])
    assert [advantage for _, advantage in group.with_advantages()] == pytest.approx(
        [-1 / (2**0.5 + 1e-4), 1 / (2**0.5 + 1e-4)]
    )


@given(
    st.lists(st.tuples(st.integers(0, 5), st.lists(st.integers(1, 9), min_size=2, max_size=6)), min_size=1, max_size=5),
    st.builds(Room, st.integers(40, 200), st.integers(1, 12), st.integers(1, 4), st.integers(1, 2)),
)
def test_micro_batches_hold_every_reply_once_and_stay_within_their_room(job, listed, room):
    groups = [
        Group(prompt, [Rollout([10 + number] * length, "", number) for number, length in enumerate(lengths)])
        for prompt, lengths in listed
    ]
    packed = RolloutSet.of(job.corpus, groups, room)
    found = [packed.corpus.document(number)[:, 0].tolist() for sequence in packed.sequences for number in sequence]
    assert sorted(found) == sorted(ids_of(job)[one.prompt] + each.reply_ids for one in groups for each in one.rollouts)
    assert len(packed) >= min(len(found), room.ranks * room.stages)
    for sequence in packed.sequences:
        assert packed.tokens(sequence) <= room.tokens and len(sequence) <= room.documents
        assert packed.corpus.shared_prefix_lengths[sequence[0]] == 0


def read(job, content):
    job.folder.rollouts.path.mkdir(exist_ok=True)
    job.folder.rollouts.of_step(1).write_bytes(content)
    return job.folder.rollouts.read(1, job.corpus, [0, 4], job.recipe.objective, tiny.VOCABULARY)


def test_labels_that_mask_nothing_leave_the_whole_prompt(chat_model, tmp_path):
    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7], "answer": "So."}]
    assert ids_of(prepared(chat_model, tmp_path, rows)) == [[5, 6, 7]]


def test_replies_are_not_replayed_after_the_reward_or_the_length_has_changed(chat_model, tmp_path):
    def replayed(steps):
        job = prepared(chat_model, tmp_path, ROWS[:1], f"objective.reward={code}:score", f"train.steps={steps}")
        return [step for step in (1, 2, 3) if job.folder.rollouts.has(step)]

    code = tmp_path / "reward.py"
    code.write_text("def score(**_): ...")
    assert replayed(steps=3) == []
    (tmp_path / "run/rollouts").mkdir(exist_ok=True)
    for step in (1, 2, 3):
        (tmp_path / f"run/rollouts/step-{step}.jsonl").touch()
    assert replayed(steps=3) == [1, 2, 3]
    assert replayed(steps=4) == [1]
    code.write_text("def score(**_): return [1]")
    assert replayed(steps=4) == []
    assert len(list((tmp_path / "run/rollouts").glob("*.rejected"))) == 3


def test_a_file_of_replies_may_be_saved_on_windows_and_in_any_order(job):
    lines = rollouts.fixed_replies([ids_of(job)[0], ids_of(job)[4]])
    lines[0]["reply"] = "a\u2028b"
    text = "\r\n".join(json.dumps(line, ensure_ascii=False) for line in [*lines[3:], *lines[:3]]) + "\r\n\r\n"
    found = [(one.reply_ids, one.reward) for group in read(job, text.encode("utf-8-sig")) for one in group.rollouts]
    assert found == [(line["reply_ids"], line["reward"]) for line in lines]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt_ids": [5, 6, 8]}, r"line 6, .* prompt_ids are not those of .*data.jsonl:7"),
        ({"group": 2}, "groups are 0 to 1"),
        ({"group": True}, "is damaged: group"),
        ({"reward": math.nan}, "is damaged: reward"),
        ({"reply_ids": []}, "is damaged: reply_ids"),
        ({"reply_ids": [3] * 10}, "past objective.max_new_tokens=9"),
        ({"reply_ids": [tiny.VOCABULARY]}, "this model's tokens are"),
        ({"reply_ids": [3], "log_probs": [-1, -2]}, "2 log_probs for 1 token"),
        ({"reply_ids": [3], "log_probs": [-1]}, "only some of its lines"),
        ("", "2 lines for group 1"),
        ('{"group": 1, "prompt', "line 6, is damaged"),
    ],
)
def test_a_damaged_or_foreign_file_of_replies_is_refused_by_name(job, change, message):
    *lines, last = rollouts.fixed_replies([ids_of(job)[0], ids_of(job)[4]])
    text = "\n".join([*map(json.dumps, lines), change if isinstance(change, str) else json.dumps(last | change)])
    with pytest.raises(BadInput, match=f"step-1.jsonl.*{message}"):
        read(job, text.encode())
