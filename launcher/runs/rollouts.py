"""A run's rollouts/ folder, which holds the replies that each step of GRPO sampled, and their rewards.

A step's file is written before the step trains. A step whose file exists samples nothing and trains on that file, so
a resumed run repeats the steps that it lost, and a user can supply the replies.
"""

import itertools
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from launcher.errors import BadInput
from launcher.recipe.schema import ObjectiveSection
from launcher.utils.disk import delete_drafts, replace_file
from launcher.utils.units import counted

if TYPE_CHECKING:
    from launcher.data.corpus import Corpus
    from launcher.data.rollouts import Group

log = logging.getLogger(__name__)

_Finite = Annotated[float, Field(allow_inf_nan=False)]
_Natural = Annotated[int, Field(ge=0)]
_ADVICE = "Delete or move that file, and the same command samples that step again."


class _Line(BaseModel):
    model_config = ConfigDict(strict=True)

    group: _Natural
    prompt_ids: list[_Natural]
    reply_ids: Annotated[list[_Natural], Field(min_length=1)]
    reply: str = ""
    reward: _Finite | None
    rewards: dict[str, _Finite | None] = {}
    log_probs: list[_Finite] | None = None


@dataclass(frozen=True)
class RolloutFolder:
    """Has a file `step-<N>.jsonl` for each step, with a line for each reply."""

    path: Path

    def of_step(self, step: int) -> Path:
        return self.path / f"step-{step}.jsonl"

    def has(self, step: int) -> bool:
        return os.path.lexists(self.of_step(step))

    def write(self, step: int, prompts: "Corpus", groups: Sequence["Group"]) -> None:
        lines = []
        for number, group in enumerate(groups):
            prompt_ids = prompts.document(group.prompt)[:, 0].tolist()
            for rollout in group.rollouts:
                line: dict[str, Any] = {"group": number, "prompt_ids": prompt_ids, "reply_ids": rollout.reply_ids}
                line |= {"reply": rollout.reply, "reward": rollout.reward}
                if rollout.rewards:
                    line["rewards"] = rollout.rewards
                if rollout.log_probs is not None:
                    line["log_probs"] = rollout.log_probs
                lines.append(json.dumps(line, ensure_ascii=False, allow_nan=False) + "\n")
        self.path.mkdir(exist_ok=True)
        replace_file(self.of_step(step), "".join(lines))

    def read(
        self, step: int, prompts: "Corpus", documents: Sequence[int], settings: ObjectiveSection, vocabulary: int
    ) -> list["Group"]:
        """Return a group for each of `documents`, which are the step's prompts.

        Raises `BadInput` if the file is damaged, or does not hold this step's replies.
        """
        from launcher.data.rollouts import Group, Rollout  # Slow to import, and listing runs does not need it.

        file = self.of_step(step)
        groups = [Group(document, []) for document in documents]
        for number, line in _lines_of(file):
            if problem := _problem_with(line, prompts, documents, settings, vocabulary):
                raise BadInput(f"{file}, line {number}, cannot be step {step} of this run: {problem}. {_ADVICE}")
            rollout = Rollout(line.reply_ids, line.reply, line.reward, line.rewards, line.log_probs)
            groups[line.group].rollouts.append(rollout)
        for number, group in enumerate(groups):
            if len(group.rollouts) != settings.group_size:
                raise BadInput(
                    f"{file} cannot be step {step} of this run: it has {counted(len(group.rollouts), 'line')} for "
                    f"group {number}, and objective.group_size is {settings.group_size}. {_ADVICE}"
                )
        if len({rollout.log_probs is None for group in groups for rollout in group.rollouts}) > 1:
            raise BadInput(f"{file} has log_probs on only some of its lines. Give them on all, or on none.")
        return groups

    def prepare(self, restarts: bool) -> None:
        """Make the folder ready for a job. A restart moves it aside, since its files may be the user's own."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise BadInput(f"this run keeps its replies in {self.path}, and a file has that name. Move that file.")
        delete_drafts(self.path / "step-*.jsonl")
        if restarts and any(self.path.glob("step-*.jsonl")):
            log.info("The earlier rollouts are now in %s.", _moved_aside(self.path, "rollouts-earlier"))

    def reject(self, step: int) -> Path:
        """Rename a step's file, so that the step is sampled again. Returns the file's new path."""
        return _moved_aside(self.of_step(step), f"step-{step}.rejected")


def _moved_aside(path: Path, name: str) -> Path:
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return path.rename(next(place for place in map(path.with_name, names) if not os.path.lexists(place)))


def _lines_of(file: Path) -> list[tuple[int, _Line]]:
    """Parse a file's lines, and return each with its number."""
    try:
        written = file.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}. {_ADVICE}") from None
    lines = []
    for number, text in enumerate(written, 1):
        try:
            if text.strip():
                lines.append((number, _Line.model_validate_json(text)))
        except ValidationError as error:
            problem = error.errors()[0]
            reason = f"{problem['loc'][0]}: {problem['msg']}" if problem["loc"] else "it is not a JSON object in UTF-8"
            raise BadInput(f"{file}, line {number}, is damaged: {reason}. {_ADVICE}") from None
    return lines


def _problem_with(
    line: _Line, prompts: "Corpus", documents: Sequence[int], settings: ObjectiveSection, vocabulary: int
) -> str | None:
    if line.group >= len(documents):
        return f"its group is {line.group}, and the step's groups are 0 to {len(documents) - 1}"
    document = documents[line.group]
    if line.prompt_ids != prompts.document(document)[:, 0].tolist():
        return f"its prompt_ids are not those of {prompts.place(document)}, which is the prompt of group {line.group}"
    tokens = len(line.reply_ids)
    if tokens > settings.max_new_tokens:
        return f"its reply has {tokens:,} tokens, which is past objective.max_new_tokens={settings.max_new_tokens}"
    if max(line.reply_ids) >= vocabulary:
        return f"its reply_ids hold {max(line.reply_ids)}, and this model's tokens are 0 to {vocabulary - 1}"
    if line.log_probs is not None and len(line.log_probs) != tokens:
        return f"it has {len(line.log_probs):,} log_probs for {counted(tokens, 'token')}"
    return None
