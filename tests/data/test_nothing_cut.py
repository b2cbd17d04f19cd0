"""By default no conversation loses its ending, a part of a reply, or the meaning of a word in it."""

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import launcher
from launcher import BadInput, Refusal
from launcher.data.batches import make_sequences
from launcher.data.chat.encoder import ChatEncoder
from launcher.data.examples import Conversation
from launcher.results.generation.encoding import PromptEncoder
from tests.data.test_reported_files import tokenizer  # noqa: F401
from tests.support import results, tiny
from tests.support.corpora import TOKENIZER, settings
from tests.support.in_process import prepare
from tests.support.tokenizer import TEMPLATE, chat

# What the template adds to a question and a reply.
AROUND = len(TOKENIZER.apply_chat_template(chat("", "")["messages"])["input_ids"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return results.save_base(tmp_path_factory.mktemp("long") / "model", max_position_embeddings=8192)


def of_lengths(folder, *lengths, more=()):
    rows = [chat(f"{at:05}", "x" * (length - AROUND - 5)) for at, length in enumerate(lengths)]
    return tiny.write_jsonl(folder / "a.jsonl", [*rows, *more])


def test_long_conversations_stay_whole_and_text_is_split_as_usual(tmp_path, model, messages):
    job = prepare(model, of_lengths(tmp_path, 3000, 5000, more=[{"text": "y" * 3000}]))
    assert job.corpus.lengths.tolist() == [3000, 5000, 2048, 955]
    assert "the longest of 5,000 tokens" in messages.text and "cut short" not in messages.text


def test_one_outlier_leaves_the_other_sequences_as_they_were(tmp_path, model):
    job = prepare(model, of_lengths(tmp_path, *[500] * 80, 8000), "train.batch_size=16")
    assert sorted(make_sequences(job.corpus, None, job.recipe)[0].sizes()) == [2000] * 20 + [8000]


def test_a_written_length_is_honoured_and_the_true_longest_is_given(tmp_path, model, messages):
    assert prepare(model, of_lengths(tmp_path, *[300] * 5), "data.max_length=64").corpus.lengths.tolist() == [64] * 5
    assert "the longest of 300 tokens" in messages.text


def test_many_examples_past_the_trained_length_are_refused_with_what_would_do(tmp_path):
    model, file = results.save_base(tmp_path / "model"), of_lengths(tmp_path, 100, 300, 400, 500)
    with pytest.raises(BadInput, match=r"3 of 4 examples are longer than the 256.*data.max_length=256") as raised:
        prepare(model, file)
    assert prepare(model, file, str(raised.value).split("'")[1]).corpus.lengths.max() == 500
    assert prepare(model, of_lengths(tmp_path, *[100] * 30, 500)).corpus.lengths.max() == 256


def test_a_length_that_does_not_fit_is_refused_with_shorter_ones_and_their_losses(tmp_path, model):
    lengths = np.array([200, 300, 600, 900, 1500, 2500, 5000, 8000])
    words = [f"model.name={model}", f"data.path={of_lengths(tmp_path, *lengths)}"]
    short, whole = (launcher.plan(None, [*words, *more], cpu_ranks=1) for more in (["data.max_length=1k"], []))
    assert whole.longest_row == 8000
    with pytest.raises(Refusal) as raised:
        launcher.plan(None, words, cpu_ranks=1, memory_limit=f"{short.tightest.needed_bytes // 1024}KiB")
    stage_boundaries = {
        int(fix.overrides[0].split("=")[1]): fix.examples_cut for fix in raised.value.fixes if fix.examples_cut
    }
    assert len(stage_boundaries) == 3 and all(
        count == (lengths > length).sum() for length, count in stage_boundaries.items()
    )
    assert f"cuts or drops {max(stage_boundaries.values())} examples" in raised.value.describe()


def test_48_conversations_get_a_dozen_steps(tmp_path, model):
    assert prepare(model, of_lengths(tmp_path, *[60] * 48)).steps == 12


CALLS = [{"function": {"name": name, "arguments": {}}} for name in ("tide", "wind")]
FIRST_CALL_ONLY = TEMPLATE.replace("{{ eos", "{{ m.tool_calls[0].function.name if m.tool_calls }}{{ eos")


@pytest.mark.parametrize(
    ("template", "reply", "loss"),
    [
        (TEMPLATE, {"reasoning_content": "Hm."}, "the reasoning"),
        (FIRST_CALL_ONLY, {"tool_calls": CALLS}, "a tool call"),
    ],
)
def test_a_template_that_loses_much_is_refused_with_one_that_does_not(tmp_path, messages, template, reply, loss):
    model, rows = results.save_base(tmp_path / "model", template), [chat(f"q{n}", "a") for n in range(4)]
    for row in rows:
        row["messages"][1] |= reply
    file = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(BadInput, match=f"4 of 4 examples lost.*{loss}.*Add data.chat_template=chatml, which"):
        prepare(model, file)
    messages.clear()
    prepare(model, file, "data.chat_template=chatml", "data.max_length=1k")
    assert " lost " not in messages.text
    assert len(prepare(model, file, "data.lossy_template=true").corpus.lengths) == 4


def test_many_prompts_that_another_template_rendered_are_refused_with_that_one(tmp_path, model):
    rows = [chat(f"<|im_start|>user\nq{n}<|im_end|>\n<|im_start|>assistant\n", "a") for n in range(4)]
    with pytest.raises(BadInput, match=r"already rendered by another template.*Add data.chat_template=chatml, "):
        prepare(model, tiny.write_jsonl(tmp_path / "a.jsonl", rows))


@pytest.mark.parametrize("marker", ["<|im_end|>", "<|im_start|>", "<|endoftext|>"])
def test_a_marker_in_a_message_is_spelt_out_in_training_and_when_asking(tokenizer, marker):  # noqa: F811
    def plain(text):
        return tokenizer(text, split_special_tokens=True)["input_ids"]

    question, reply = f"What is {marker}?", f"The token {marker} marks a turn."
    messages = [{"role": "system", "content": "Hi."}, *chat(question, reply)["messages"]]
    asked = [1, *plain("system\nHi."), 2, 198, 1, *plain(f"user\n{question}"), 2, 198, 1, *plain("assistant\n")]
    tokens = ChatEncoder(tokenizer, settings(), [2]).encode(Conversation(messages, None, [2]), set())
    assert tokens.input_ids == [*asked, *plain(reply), 2, 198]
    assert tokens.labels == [-100] * len(asked) + [*plain(reply), 2, -100]
    assert PromptEncoder(tokenizer, settings(), False, "Hi.", None).encode(question).ids == asked


def test_a_marker_that_is_found_after_normalizing_is_text_too_and_a_users_own_token_is_not():
    backend = Tokenizer(models.WordLevel({text: n for n, text in enumerate("?<>/sabu")}, "?"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.add_special_tokens([AddedToken("</s>", normalized=True), "<ACT>"])
    template = "{% for m in messages %}{{ m.role[0] + m.content }}</s>{% endfor %}{{ 'a' if add_generation_prompt }}"
    made = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    conversation = Conversation(chat("b", "b</s>b<ACT>")["messages"], None, [1])
    labels = ChatEncoder(made, settings(), []).encode(conversation, set()).labels
    assert made.convert_ids_to_tokens(labels[labels.count(-100) :]) == [*"b</s>b", "<ACT>", "</s>"]


def test_a_prompt_past_the_models_length_is_refused_by_its_beginning():
    lengths = []

    class Counting:
        def __call__(self, text, **options):
            lengths.append(len(text))
            return TOKENIZER(text, **options)

    encoder = PromptEncoder(Counting(), settings(), True, None, 256)
    with pytest.raises(BadInput, match=r"about 10,00\d,000 tokens, and this model's positions end at 256"):
        encoder.encode("a red bell" * 10**6)
    assert max(lengths) < 10**4 and len(encoder.encode("a" * 254).ids) == 255
