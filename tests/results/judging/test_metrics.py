"""The built-in metrics of text, numbers and JSON."""

import subprocess
import sys
import time

import pytest

from launcher.errors import BadInput
from launcher.recipe.metrics import BUILT_IN_METRICS
from launcher.results.generation.decoding import EncodedPrompt, Reply
from launcher.results.generation.response_parsing import reply_from
from launcher.results.judging.metrics import check_questions, load_metrics
from launcher.results.judging.questions import Question
from tests.support.tokenizer import make_tokenizer


def score(name, text, expected, raw=""):
    message = None if expected is None else {"role": "assistant", "content": expected}
    (metric,) = load_metrics([name])
    return metric.score([Question("Q", message, {}, "here")], [Reply(text, [], False, raw)])[0]


@pytest.mark.parametrize(
    ("reply", "expected", "exact", "contains"),
    [
        (" Paris\n", "Paris", 1, 1),
        ("a \r\nb", "a\nb", 1, 1),
        ("Cafe\u0301", "Café", 1, 1),
        ("New York", "New\u00a0York", 1, 1),
        ("it's", "it\u2019s", 0, 1),
        ("paris", "Paris", 0, 1),
        ("Paris.", "Paris", 0, 1),
        ("It is **NEW\nYORK**!", "New York.", 0, 1),
        ("a\n  b", "a\nb", 0, 1),
        ("unsafe", "safe", 0, 0),
        ("72, 7.5, 1,7 or -7", "7", 0, 0),
        ("It is 7.", "7", 0, 1),
        ("答案是北京。", "北京", 0, 1),
        ("Use C++, then", "C++", 0, 1),
        ("", "Paris", 0, 0),
        ("<think>Rome?</think>\n\nParis", "Paris", 1, 1),
        ("Rome?</think>Paris", "<think>Easy.</think> Paris", 1, 1),
        ("<think>Paris?</think>Rome", "Paris", 0, 0),
        ("<think>Paris, or", "Paris", 0, 0),
        ("<reasoning>Rome?</reasoning>\n<answer>\nParis\n</answer>", "Paris", 1, 1),
    ],
)
def test_text(reply, expected, exact, contains):
    assert (score("exact_match", reply, expected), score("contains", reply, expected)) == (exact, contains)


@pytest.mark.parametrize(
    ("text", "raw"),
    [
        ("<b>Paris</b>[END]", "<b>Paris</b>"),
        ("Rome<b>Paris</b>", "[THINK]Rome[/THINK]<b>Paris</b>"),
        ("thought\nRome<b>Paris</b>", "<|channel>thought\nRome<channel|><b>Paris</b>"),
        ("Rome<b>Paris</b>", "<|START_THINKING|>Rome<|END_THINKING|><|START_RESPONSE|><b>Paris</b><|END_RESPONSE|>"),
        (
            "analysisRomeassistantfinal<b>Paris</b>",
            "<|channel|>analysis<|message|>Rome<|end|><|start|>assistant<|channel|>final<|message|><b>Paris</b>",
        ),
    ],
)
def test_neither_a_stop_token_nor_reasoning_between_special_tokens_is_the_answer(text, raw):
    assert score("exact_match", text, "<b>Paris</b>", raw) == 1


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("First 48, then 24, so 72.", "72", "48"),
        ("It costs $1,234.50.", "1234.5", "234.5"),
        ("12,34,567 rupees", "1234567", "567"),
        ("1,000,001", "1000001", "1000000"),
        ("1234567.51", "1234567.510", "1234567.50"),
        ("Es sind 1.234,5 kg", "1234.5", "5"),
        ("1 250 000", "1'250'000", "0"),
        ("In 2020 150 left", "150", "2020150"),
        ("2,5", "2.5", "3,5"),
        ("They are 1,2,3", "3", "2.3"),
        ("It fell to -5 degrees", "-5", "5"),
        ("\u22125", "-5", "5"),
        ("a loss: -$20", "-20", "20"),
        ("pages 3-5", "5", "-5"),
        ("- 5 apples", "5", "-5"),
        ("3/4", "0.75", "4"),
        ("1 1/2 cups", "1.5", "0.5"),
        ("1/3", "0.333", "0.33"),
        ("0.6667", "2/3", "0.6666"),
        (".5", "1/2", "5"),
        ("0.30000000000000004", "0.3", "0.3001"),
        ("50%", "50", "0.5"),
        ("1.5e3", "1500", "3"),
        (r"$1.5 \times 10^{-3}$", "0.0015", "-3"),
        ("48 + 24 = <<48+24=72>>72\n#### 72\nQuestion 2", "Half is 24.\n#### 72", "2"),
        ("#### 1. Add\nThat makes 72", "72", "1"),
        (r"\boxed{72} in 3 steps", "72", "3"),
        (r"\boxed{-\dfrac{3}{4}}", "-0.75", "0.75"),
        (r"\boxed{2\frac12}", "2.5", "0.5"),
        (r"\boxed{x = \$1{,}250 \text{ dollars}}", "1250", "250"),
        (r"\boxed{90^\circ}", "90", "9"),
        (r"\boxed{12 \text{ cm}^2}", "12", "2"),
        ("The answer is **72**, since 72 / 8 = 9.", "72", "9"),
        ("The answer is 8 * 9 = 72.", "72", "8"),
        ("The answer is 6 (6 * 7 = 42)", "6", "42"),
        ("Here is how to get the answer:\n\n1. She has 16 eggs.\n2. So she makes $18.", "18", "1"),
        (r"\boxed{18\ \text{km}}", "18", "1"),
        (r"\boxed{\textbf{42}~\text{km}}", "42", "4"),
        ("Answer: 72\nChecked 2 times", "72", "2"),
        ("<think>It is 9.</think>72", "72.0", "9"),
    ],
)
def test_number(reply, right, wrong):
    assert (score("number", reply, right), score("number", reply, wrong)) == (1, 0)


@pytest.mark.parametrize(
    "reply", ["No idea", r"\boxed{2\sqrt{3}}", r"\boxed{x+3}", r"\boxed{(2, 3)}", r"3\pi", "2^3", "3/0", "<think>3"]
)
def test_a_formula_is_not_its_last_digit(reply):
    assert score("number", reply, "3") == 0
    assert score("number", "3", reply) is None


@pytest.mark.parametrize(
    ("reply", "expected", "value"),
    [
        ('{"b": [1.0, null], "a": "x"}', '{"a":"x","b":[1,null]}', 1),
        ('Here:\n```json\n{"a": 1}\n```\nDone.', '```\n{"a": 1}\n```', 1),
        ('{"code": "```py```"}', '{"code":"```py```"}', 1),
        ('<think>{"a": 2}</think>{"a": 1}', '{"a": 1}', 1),
        ('{"a": true}', '{"a": 1}', 0),
        ('{"a": [0]}', '{"a": [false]}', 0),
        ('{"a": "1"}', '{"a": 1}', 0),
        ("[2, 1]", "[1, 2]", 0),
        ('{"a": 1, "b": null}', '{"a": 1}', 0),
        ('Sure: {"a": 1}', '{"a": 1}', 0),
        ("{'a': 1}", '{"a": 1}', 0),
        ("null", "null", 1),
        ('{"any": 1}', None, 1),
        ('{"any": NaN}', None, 0),
        ('{"any": 1', None, 0),
        ("5", None, 0),
        ("{}", "Paris", None),
    ],
)
def test_json(reply, expected, value):
    assert score("json", reply, expected) == value


@pytest.mark.parametrize(
    ("prompt", "text", "value"),
    [("<think>\n", "Maybe 7", 0), ("<think>\n", "Maybe 8</think>7", 1), ("<think>\n</think>\n", "Maybe 7", 1)],
)
def test_reasoning_that_the_prompt_opened_has_to_be_closed(ask, prompt, text, value):
    tokenizer = make_tokenizer()
    reply = reply_from(tokenizer, EncodedPrompt(tokenizer.encode(prompt)), tokenizer.encode(text)[1:], is_cut=True)
    assert load_metrics(["number"])[0].score(ask([{"prompt": "Q", "answer": 7}]), [reply]) == [value]


def test_any_of_a_list_of_answers_is_right(ask):
    rows = [
        {"prompt": "Q", "answer": ["1", "2"]},
        {"prompt": "Q", "answers": {"text": ["1", "2"], "answer_start": [0, 9]}},
        {"prompt": "Q", "answer": '["1", "2"]'},
    ]
    exact, contains, number, json = load_metrics(["exact_match", "contains", "number", "json"])
    for metric in (exact, contains):
        assert metric.score(ask(rows), [Reply("1", [], False)] * 3) == [1, 1, 0]
    assert number.score(ask(rows[:1]) * 2, [Reply("1.0", [], False), Reply("3", [], False)]) == [1, 0]
    assert json.score(ask(rows[:1]) * 2, [Reply('["1","2"]', [], False), Reply("1", [], False)]) == [1, 0]


def test_rows_that_a_metric_cannot_score_are_named_before_generating(ask, messages):
    rows = [{"prompt": "Q", "answer": "Paris"}, {"prompt": "Q", "truth": "7"}]
    check_questions(load_metrics(["exact_match"]), ask(rows))
    assert "exact_match leaves out 1 of 2 rows" in messages.text and "line 2" in messages.text
    with pytest.raises(BadInput, match=r"number needs an expected answer with a number.*line 1 expects 'Paris'"):
        check_questions(load_metrics(["number"]), ask(rows))
    with pytest.raises(BadInput, match=r"'truth'.*data.columns.completion=<column>"):
        check_questions(load_metrics(["contains"]), ask(rows[1:]))
    with pytest.raises(BadInput, match="no row offers or calls one"):
        check_questions(load_metrics(["tool_call"]), ask(rows))


@pytest.mark.parametrize(
    ("specs", "error"),
    [
        (["exact"], "exact_match"),
        (["score.py"], "score.py:score"),
        (["package.module:score"], "should name a Python file"),
        ([7], "a name or a function"),
        ([lambda: 0, lambda: 1], "two metrics are named"),
        (["a.py:loss"], "cannot be named `loss`"),
    ],
)
def test_a_wrong_name_is_refused(specs, error):
    with pytest.raises(BadInput, match=error):
        load_metrics(specs)


@pytest.mark.timed
@pytest.mark.parametrize(
    "unit", ["1", "1,", "1,11", "1 ", "[", '{"name":', "```", "<think>", "answer is 1+", "<tool_call>a"]
)
def test_a_reply_that_repeats_itself_is_scored_quickly(unit):
    started = time.process_time()
    values = [score(name, unit * 8000, '{"a": 7}') for name in BUILT_IN_METRICS if name != "tool_call"]
    assert values == [0, 0, 0, 0]
    assert score("tool_call", unit * 8000, '{"name": "f", "arguments": {}}') == 0
    assert time.process_time() - started < 2


def test_judging_and_servers_need_no_torch():
    modules = "judging.scores", "generation.server", "generation.reply_file"
    code = "".join(f"import launcher.results.{name}; " for name in modules) + "import sys; print(sorted(sys.modules))"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "'launcher.results.judging.metrics'" in imported
    assert "'torch'" not in imported and "'transformers'" not in imported
