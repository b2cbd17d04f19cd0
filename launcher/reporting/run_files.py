"""Reading and validating a run folder's files for a report. The run may still be in progress."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from launcher.errors import BadInput
from launcher.recipe.scoring import Scoring

Amount = Annotated[float, Field(ge=0, le=1e300)]
Number = Annotated[float, Field(ge=-1e300, le=1e300)]
M = TypeVar("M", bound=BaseModel)


class Evaluated(BaseModel):
    """The evaluation metrics in a line of metrics.jsonl. They are None for a step that was not evaluated."""

    step: Amount
    eval_loss: Number | None = None
    eval_reward_margin: Number | None = None
    eval_reward_accuracy: Number | None = None
    eval_chosen_logp: Number | None = None
    eval_rejected_logp: Number | None = None
    eval_desirable_reward: Number | None = None
    eval_undesirable_reward: Number | None = None
    eval_kl_baseline: Number | None = None
    eval_kl: Number | None = None
    eval_sources: dict[str, Amount] = {}
    # Every figure of the evaluation, by its name without `eval_`. The task metrics are among them.
    eval_figures: dict[str, Number | None] = {}

    @model_validator(mode="before")
    @classmethod
    def _with_nested_keys(cls, line: Any) -> Any:
        if not isinstance(line, dict):
            return line
        sources = {key.partition("/")[2]: line[key] for key in line if key.startswith("eval_loss/")}
        before = {key.removeprefix("base_"): line[key] for key in line if key.startswith("base_eval_")}
        figures = {key.removeprefix("eval_"): line[key] for key in line if key.startswith("eval_")}
        baseline = {"step": 0} | before if before else None
        return line | {"eval_sources": sources, "eval_figures": figures, "baseline": baseline}


class StepLine(Evaluated):
    loss: Number
    lr: Amount
    tokens: Amount
    seconds: Annotated[Amount, Field(gt=1e-9)]
    grad_norm: Amount | None = None
    reward_margin: Number | None = None
    reward_accuracy: Number | None = None
    chosen_logp: Number | None = None
    rejected_logp: Number | None = None
    desirable_reward: Number | None = None
    undesirable_reward: Number | None = None
    kl_baseline: Number | None = None
    kl: Number | None = None
    # GRPO's figures. `seconds` includes `sampling_seconds`.
    sampling_seconds: Amount = 0
    reward: Number | None = None
    reply_length: Amount | None = None
    cut_share: Amount | None = None
    no_signal_share: Amount | None = None
    entropy: Number | None = None
    sampler_gap: Amount | None = None
    # The metrics of the evaluation before training. Only the first step's line of metrics.jsonl has them.
    baseline: Evaluated | None = None


class PlannedDevice(BaseModel):
    rank: int
    name: str
    capacity_bytes: Amount
    peak_bytes: Amount


class Planned(BaseModel):
    strategy: str
    precision: str
    layout: dict[str, int]
    steps: int | None
    step_seconds: Amount
    tokens_per_second: Amount = 0
    devices: Annotated[list[PlannedDevice], Field(min_length=1)]


class MeasuredDevice(BaseModel):
    rank: int
    device: str
    peak_bytes: Amount
    tokens: Amount
    busy: Amount
    routed_tokens: Amount = 0


class Audit(BaseModel):
    ok: bool = True
    problem: str | None = None
    ranks: list[MeasuredDevice] = []
    expert_load: dict[int, list[Amount]] = {}


class Sample(BaseModel):
    prompt: str
    before: str
    after: str
    expected: str | None = None


class Samples(BaseModel):
    samples: list[Sample] = []
    problem: str | None = None


class ScoredReply(BaseModel):
    """A line of replies/step-N.jsonl: one step's reply to a held-out prompt."""

    place: str
    prompt: str | list[dict[str, Any]]
    expected: str | None = None
    reply: str
    is_cut: bool = False
    scores: dict[str, Number | None]


class RunRecord(BaseModel):
    settings: dict[str, Any] = {}
    variant: list[str] = []
    result_step: int | None = None
    scoring: Scoring = Scoring()


@dataclass(frozen=True)
class RunFiles:
    path: Path
    lines: list[StepLine]
    plan: Planned
    audit: Audit
    recipe: str
    samples: Samples
    record: RunRecord

    @property
    def baseline(self) -> Evaluated | None:
        return self.lines[0].baseline if self.lines else None

    @classmethod
    def read(cls, path: Path) -> "RunFiles":
        if not (path / "plan.json").is_file():
            raise BadInput(f"{path} is not the folder of a run that has begun, or of a sweep: it has no plan.json.")
        plan = _parse(Planned, _text(path / "plan.json"), str(path / "plan.json"))

        def optional(model: type[M], name: str) -> M:
            return _parse(model, _text(path / name) or "{}", str(path / name))

        return cls(
            path=path,
            plan=plan,
            audit=optional(Audit, "audit.json"),
            samples=optional(Samples, "samples.json"),
            record=optional(RunRecord, "run.json"),
            lines=read_lines(path),
            recipe=_text(path / "recipe.yaml"),
        )


def read_lines(run: Path) -> list[StepLine]:
    return _parse_lines(StepLine, run / "metrics.jsonl")


def read_replies(run: Path, step: int) -> list[ScoredReply]:
    """Return the replies that the run scored at `step`, or none if it has no file of them. Step 0 is the base model."""
    return _parse_lines(ScoredReply, run / "replies" / f"step-{step}.jsonl")


def _parse_lines(model: type[M], file: Path) -> list[M]:
    # Ignore any text after the file's last newline, because the run may still be writing that line.
    written = _text(file).split("\n")[:-1]
    return [_parse(model, line, f"{file}, line {at}") for at, line in enumerate(written, 1) if line.strip()]


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}.") from None


def _parse(model: type[M], text: str, place: str) -> M:
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadInput(f"{place} is damaged: {'.'.join(map(str, problem['loc']))} {problem['msg']}.") from None
