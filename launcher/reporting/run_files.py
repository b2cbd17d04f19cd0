"""A run folder, read for a report. The run may still be going."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError

from launcher.errors import BadInput

Amount = Annotated[float, Field(ge=0, le=1e300)]
Number = Annotated[float, Field(ge=-1e300, le=1e300)]
M = TypeVar("M", bound=BaseModel)


class StepLine(BaseModel):
    step: Amount
    loss: Amount
    lr: Amount
    tokens: Amount
    seconds: Annotated[Amount, Field(gt=1e-9)]
    grad_norm: Amount | None = None
    eval_loss: Amount | None = None
    reward_margin: Number | None = None
    reward_accuracy: Number | None = None
    chosen_logp: Number | None = None
    rejected_logp: Number | None = None
    eval_reward_margin: Number | None = None
    eval_reward_accuracy: Number | None = None
    eval_chosen_logp: Number | None = None
    eval_rejected_logp: Number | None = None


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


@dataclass(frozen=True)
class RunFiles:
    path: Path
    lines: list[StepLine]
    plan: Planned
    audit: Audit
    recipe: str

    @classmethod
    def read(cls, path: Path) -> "RunFiles":
        if not (path / "plan.json").is_file():
            raise BadInput(f"{path} is not the folder of a run that has begun: it has no plan.json.")
        # What follows the last newline is a line that is still being written.
        written = _text(path / "metrics.jsonl").split("\n")[:-1]
        place = f"{path / 'metrics.jsonl'}, line"
        lines = [_parse(StepLine, line, f"{place} {at}") for at, line in enumerate(written, 1) if line.strip()]
        plan = _parse(Planned, _text(path / "plan.json"), str(path / "plan.json"))
        audit = _parse(Audit, _text(path / "audit.json") or "{}", str(path / "audit.json"))
        return cls(path, lines, plan, audit, _text(path / "recipe.yaml"))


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
