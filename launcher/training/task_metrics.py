"""Measuring `train.metrics` during a run: greedy replies to the held-out questions, and their scores."""

import json
import logging
from collections.abc import Sequence
from functools import cache, partial

from launcher.data.corpus import Corpus
from launcher.errors import BadInput
from launcher.hardware.meters import Activity
from launcher.model.spec import ModelSpec
from launcher.recipe.metrics import is_code
from launcher.recipe.schema import DataSection
from launcher.results.exporting.serving import Serving
from launcher.results.generation.decoding import Decoding, EncodedPrompt, Reply
from launcher.results.generation.encoding import PromptEncoder
from launcher.results.generation.prompts import as_shown
from launcher.results.judging.metrics import Metric, load_metrics
from launcher.results.judging.questions import Question
from launcher.results.judging.reward import Reward
from launcher.results.judging.scores import Scores
from launcher.training.first_rank import on_first_rank
from launcher.training.job import Job
from launcher.training.sampling.sampler import RankSampler
from launcher.training.trainer import Trainer

log = logging.getLogger(__name__)


class TaskMetrics:
    """Scores a job's questions at its evaluations. Every rank generates, and only rank 0 runs the metrics.

    Create this before the model loads, so that a mistake in a user's function stops the job at once.
    """

    def __init__(self, job: Job, activity: Activity) -> None:
        self._job = job
        self._metrics: list[Metric] = []
        activity.beat("loading the task metrics")
        on_first_rank(self._load_metrics)
        self._prompts = encode_questions(job.questions, job.spec, job.recipe.data, job.corpus, job.eval_corpus)
        self._serving = Serving.of(job.spec, job.recipe.data, job.corpus.has_conversations)

    def measure(self, step: int, trainer: Trainer) -> dict[str, float]:
        """Return each metric's mean on the trainer's current weights, and write the step's file in replies/.

        A metric that applied to no reply is left out.
        """
        activity = trainer.engine.setup.activity
        when = f"after step {step}" if step else "before training"
        max_new_tokens = self._job.recipe.train.max_new_tokens
        activity.beat(f"generating the replies {when}")
        sampler = RankSampler(trainer.engine, self._job.spec, self._serving, trainer.images.weights)
        replies = sampler.replies(self._prompts, Decoding(max_new_tokens))
        activity.beat(f"scoring the replies {when}")
        means = on_first_rank(partial(self._score, step, replies))

        remarks = [f"{name} {'has no value' if mean is None else f'{mean:.4f}'}" for name, mean in means.items()]
        if cut := sum(reply.is_cut for reply in replies):
            remarks.append(f"{cut:,} of {len(replies):,} replies reached train.max_new_tokens={max_new_tokens}")
        log.info("Task metrics %s: %s", when, "; ".join(remarks))
        return {name: mean for name, mean in means.items() if mean is not None}

    def _load_metrics(self) -> None:
        specs = self._job.recipe.train.measured_metrics
        self._metrics = load_metrics(specs)
        for spec, metric in zip(specs, self._metrics, strict=True):
            if is_code(spec):  # The built-in metrics were checked when the job was prepared.
                metric.check(self._job.questions)
        if self._job.recipe.measures_reward:
            reward = Reward(self._job.recipe.objective.reward)
            reward.check_functions(self._job.questions)
            self._metrics.insert(0, reward)

    def _score(self, step: int, replies: list[Reply]) -> dict[str, float | None]:
        questions = self._job.questions
        scores = Scores.of(self._metrics, questions, replies)
        lines = [
            {
                "place": question.place,
                "prompt": as_shown(question.prompt),
                "expected": _expected_text(question),
                "reply": reply.text,
                "is_cut": reply.is_cut,
                "scores": scores.of_question(index),
            }
            for index, (question, reply) in enumerate(zip(questions, replies, strict=True))
        ]
        self._job.folder.replies.write(step, lines)
        return scores.means()


def _expected_text(question: Question) -> str | None:
    """Return a question's expected reply for people to read, with its tool calls as JSON."""
    if not question.expected:
        return None
    calls = question.expected.get("tool_calls")
    return f"{question.expected['content']}{json.dumps(calls, ensure_ascii=False) if calls else ''}"


def encode_questions(
    questions: Sequence[Question], spec: ModelSpec, data: DataSection, corpus: Corpus, eval_corpus: Corpus | None
) -> list[EncodedPrompt]:
    """Tokenize the questions' prompts as `shardfit generate` would for a model that was trained on `corpus`."""
    has_images = any(one and one.images for one in (corpus, eval_corpus))
    is_chat = corpus.has_conversations
    encoder = cache(partial(PromptEncoder.for_model, spec, data, has_images=has_images, has_conversations=is_chat))
    prompts = []
    for question in questions:
        try:
            prompts.append(
                EncodedPrompt(question.prompt_ids) if question.prompt_ids else encoder().encode(question.prompt)
            )
        except BadInput as error:
            raise BadInput(f"train.metrics cannot use {question.place}: {error}") from None
    return prompts
