"""Generating sample replies to `output.prompts` with the base model and the trained model, for the run's report."""

import itertools
import logging
from dataclasses import replace
from typing import Any

import numpy as np

from launcher.data.examples import Conversation, Pair, parse_example
from launcher.data.holding_out import split_documents
from launcher.data.readers import Reader
from launcher.errors import BadInput, Stopped, first_line
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.reporting.replies import last_words
from launcher.results.generation.answering import Generation
from launcher.results.generation.decoding import Answers, Decoding, PromptOptions
from launcher.results.generation.prompts import as_shown, before_the_reply
from launcher.results.judging.questions import Question
from launcher.results.locating import held_place
from launcher.results.opening import open_trained, recipe_of
from launcher.runs.checkpoints.choosing import CheckpointChoice
from launcher.training.job import Job
from launcher.utils import signals
from launcher.utils.terminal import silenced

log = logging.getLogger(__name__)

_NEW_TOKENS = 128


def write_samples(job: Job, hardware: HardwareFlags, trust_remote_code: bool) -> None:
    """Generate replies to `output.prompts`, and write them to samples.json.

    Training has already finished, so an error in generating is only logged as a warning.
    """
    log.info("Answering output.prompts before and after; `shardfit report` shows the replies.")
    try:
        with signals.interruptible(), silenced():
            content: dict[str, Any] = {"samples": _samples(job, hardware, trust_remote_code)}
    except Stopped:
        return
    except Exception as error:
        content = {"samples": [], "problem": first_line(error)}
        log.warning("output.prompts went unanswered: %s Try `shardfit generate --base`.", content["problem"])
    job.folder.write_json(job.folder.samples.name, content)


def _samples(job: Job, hardware: HardwareFlags, trust_remote_code: bool) -> list[dict[str, Any]]:
    """Return the base model's and the trained model's reply to each prompt of `output.prompts`.

    That setting is either a list of prompts, or the number of prompts to take from the data.
    """
    asked = job.recipe.output.prompts
    examples = _some_examples(job, asked) if isinstance(asked, int) else []
    prompts: list[Any] = asked if isinstance(asked, list) else list(map(before_the_reply, examples))
    options = PromptOptions(Decoding(_NEW_TOKENS), with_base=True)
    with held_place(str(job.folder.path), CheckpointChoice()) as held:
        trained = open_trained(held, recipe_of(held, []), trust_remote_code)
        found = find_hardware(hardware, to_run=True)
        answers = Answers()
        generation = Generation.of(trained, found, prompts, options, most_copies=1)
        generation.answer_share(0, answers.add)
    expected_replies = [
        _last_words(example) if example.messages[-1]["role"] == "assistant" else None for example in examples
    ]
    return [
        {
            "prompt": _last_words(prompt),
            "before": answers.base[index].text,
            "after": answers.tuned[index].text,
            "expected": expected,
        }
        for index, (prompt, expected) in enumerate(itertools.zip_longest(prompts, expected_replies))
    ]


def _last_words(prompt: str | Conversation) -> str:
    return last_words(as_shown(prompt))


def _with_expected_reply(question: Question) -> Conversation:
    prompt = question.prompt
    if isinstance(prompt, str):
        prompt = Conversation([{"role": "user", "content": prompt}], tools=None, replies=[])
    return replace(prompt, messages=[*prompt.messages, question.expected]) if question.expected else prompt


def _some_examples(job: Job, count: int) -> list[Conversation]:
    """Read the first `count` held-out conversations, or training conversations if nothing is held out."""
    if job.prompt_rows:
        return list(map(_with_expected_reply, (job.questions or tuple(job.prompt_rows.values()))[:count]))
    data = job.recipe.data
    split = split_documents(job.corpus, job.eval_corpus, job.recipe)
    documents = split.training if split.held_out is None else split.held_out
    numbers = np.unique((job.eval_corpus or job.corpus).example_numbers[documents])
    wanted = set(numbers.tolist())
    conversations: list[Conversation] = []
    for number, (source, record) in enumerate(Reader(data.sources(data.eval_path or data.path))):
        if len(conversations) == count or number > numbers[-1]:
            break
        if number in wanted:
            example = parse_example(record, source, job.spec.traits.vocabulary, job.corpus.kind)
            example = example.chosen if isinstance(example, Pair) else example
            if not isinstance(example, Conversation) or example.is_desirable is False:
                continue
            ends_with_a_reply = len(example.messages) - 1 in example.replies
            if ends_with_a_reply and before_the_reply(example):
                conversations.append(example)
    if not conversations:
        raise BadInput("the data has no conversation to take prompts from. Write them out, as a list.")
    return conversations
