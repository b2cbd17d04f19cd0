"""Getting one step's groups of replies for GRPO: from the step's file if it exists, or else by sampling and scoring."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from launcher.data.rollouts import Group, Rollout
from launcher.hardware.meters import Activity
from launcher.results.exporting.serving import Serving
from launcher.results.generation.decoding import Decoding, EncodedPrompt, Reply
from launcher.results.generation.encoding import PromptEncoder
from launcher.results.generation.prompt_images import images_of
from launcher.results.judging.questions import Question
from launcher.results.judging.reward import Reward
from launcher.runs.lock import check_still_held
from launcher.training.first_rank import on_first_rank
from launcher.training.job import Job
from launcher.training.sampling.sampler import RankSampler
from launcher.training.sampling.served import ServedSampler
from launcher.training.trainer import Trainer
from launcher.utils.disk import explaining_no_room


class GroupSampler:
    """Every rank calls each method, and gets the same groups. Only rank 0 runs the reward and touches the files.

    Create this before the model loads, so that a mistake in a user's function stops the job at once.
    """

    def __init__(self, job: Job, activity: Activity, steps_per_epoch: int) -> None:
        self._job = job
        self._activity = activity
        self._steps_per_epoch = steps_per_epoch
        self._settings = job.recipe.objective
        self._reward: Reward | None = None
        self._served: ServedSampler | None = None
        activity.beat("loading the reward")
        on_first_rank(self._load_reward)
        self.serving = Serving.of(job.spec, job.recipe.data, job.corpus.has_conversations)

    def stored(self, step: int, prompts: Sequence[int]) -> list[Group] | None:
        """Return the groups in the step's file, or None if it has none. `prompts` indexes the job's corpus."""
        job = self._job
        folder = job.folder.rollouts

        def read() -> list[Group] | None:
            if not folder.has(step):
                return None
            return folder.read(step, job.corpus, prompts, self._settings, job.spec.traits.vocabulary)

        self._activity.beat(f"reading the replies of step {step}")
        return on_first_rank(read)

    def sampled(self, step: int, prompts: Sequence[int], trainer: Trainer) -> list[Group]:
        """Sample a group for each of `prompts` from the trainer's current weights, score it, and write the file."""
        settings = self._settings
        # A sample's noise is seeded by its prompt, its number and this seed. A step may have one prompt twice, so the
        # numbers of the second group go on from those of the first.
        seed = self._job.recipe.train.seed * 2**32 + step
        decoding = Decoding(settings.max_new_tokens, settings.temperature, seed=seed)
        drawn: Counter[bytes] = Counter()
        samples = []
        for prompt in map(self._encoded, prompts):
            first = drawn[prompt.digest]
            samples += [replace(prompt, sample=first + number) for number in range(settings.group_size)]
            drawn[prompt.digest] += settings.group_size

        self._activity.beat(f"sampling the replies of step {step}")
        replies = self._replies(samples, decoding, step, trainer)
        self._activity.beat(f"scoring the replies of step {step}")
        return on_first_rank(partial(self._scored_and_written, step, prompts, replies))

    def _replies(self, samples: list[EncodedPrompt], decoding: Decoding, step: int, trainer: Trainer) -> list[Reply]:
        if self._settings.server:
            self._served = self._served or ServedSampler(trainer.engine, self._job, self._activity)
            return self._served.replies(samples, decoding, step)
        # Leave out the model's generation config. With its repetition penalty, for example, the replies would not be
        # samples of the policy whose gradient is taken.
        sampler = RankSampler(trainer.engine, self._job.spec, self.serving, trainer.images.weights, settings={})
        return sampler.replies(samples, decoding)

    def _load_reward(self) -> None:
        self._reward = Reward(self._settings.reward)
        self._reward.check_functions(list(self._job.prompt_rows.values()))

    def _scored_and_written(self, step: int, prompts: Sequence[int], replies: list[Reply]) -> list[Group]:
        assert self._reward
        job = self._job
        size = self._settings.group_size
        questions = [self._row(prompt) for prompt in prompts for _ in range(size)]
        self._reward.set_progress(step - 1, job.steps, self._steps_per_epoch)
        parts = self._reward.parts(questions, replies)
        totals = self._reward.totals(parts, questions)
        rollouts = [
            Rollout(
                reply_ids=reply.tokens,
                reply=reply.text,
                reward=total,
                rewards=parts.of_question(index) if len(parts.values) > 1 else {},
                log_probs=reply.log_probs,
            )
            for index, (reply, total) in enumerate(zip(replies, totals, strict=True))
        ]
        groups = [Group(prompt, rollouts[at * size : (at + 1) * size]) for at, prompt in enumerate(prompts)]
        check_still_held(job.folder.path, job.lock_token)
        with explaining_no_room(job.folder.path, "Make room there, and the same command goes on."):
            job.folder.rollouts.write(step, job.corpus, groups)
        return groups

    def _row(self, prompt: int) -> Question:
        return self._job.prompt_rows[int(self._job.corpus.example_numbers[prompt])]

    def _encoded(self, prompt: int) -> EncodedPrompt:
        asked = self._row(prompt).prompt
        if images_of(asked):
            return self._image_encoder.encode(asked)
        return EncodedPrompt(self._job.corpus.document(prompt)[:, 0].tolist(), tools=getattr(asked, "tools", None))

    @cached_property
    def _image_encoder(self) -> PromptEncoder:
        job = self._job
        is_chat = job.corpus.has_conversations
        return PromptEncoder.for_model(job.spec, job.recipe.data, has_images=True, has_conversations=is_chat)
