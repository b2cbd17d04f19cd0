"""One HTML page for some runs. It has no script and fetches nothing, and every value in it is escaped."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import fmean

import jinja2

from launcher.reporting import charts
from launcher.reporting.charts import Chart, Series
from launcher.reporting.naming import run_names
from launcher.reporting.run_files import Evaluated, MeasuredDevice, PlannedDevice, RunFiles, StepLine
from launcher.utils.units import format_bytes, format_seconds

_OF_PAIRS = {
    "reward_margin": "Reward margin",
    "reward_accuracy": "Reward accuracy",
    "chosen_logp": "Log-probability of chosen replies",
    "rejected_logp": "Log-probability of rejected replies",
}


@dataclass(frozen=True)
class _Device:
    planned: PlannedDevice
    measured: MeasuredDevice | None
    # Of all the tokens that the ranks have worked on.
    planned_share: float
    share: float


def render_report(runs: list[RunFiles]) -> str:
    labels = list(run_names({run.path: run.record.model_dump() for run in runs}).values())

    def series(style: str, value: Callable[[StepLine], float | None], suffix: str = "") -> list[Series]:
        points = [[(line.step, y) for line in run.lines if (y := value(line)) is not None] for run in runs]
        return [Series(at, labels[at] + suffix, style, own) for at, own in enumerate(points)]

    def evaluated(style: str, value: Callable[[Evaluated], float | None], suffix: str = "") -> list[Series]:
        """Chart what evaluations measure, from the one before the first step on."""
        lines = [filter(None, [run.baseline, *run.lines]) for run in runs]
        points = [[(line.step, y) for line in own if (y := value(line)) is not None] for own in lines]
        return [Series(at, labels[at] + suffix, style, own) for at, own in enumerate(points)]

    estimates = [Series(at, f"{labels[at]}, estimated", "dashes", _estimated_speed(run)) for at, run in enumerate(runs)]
    evaluations = evaluated("dots", lambda line: line.eval_loss, ", evaluation")
    has_evaluations = any(one.points for one in evaluations)
    losses = [*series("line", lambda line: line.loss), *evaluations]
    speeds = [*series("line", lambda line: line.tokens / line.seconds), *estimates]
    plots = [
        Chart("Loss", "rings: evaluation" if has_evaluations else "", losses, False),
        Chart("Learning rate", "", series("line", lambda line: line.lr), True),
        Chart("Tokens per second", "dashed: the plan's estimate", speeds, True),
        Chart("Gradient norm", "before clipping", series("line", lambda line: line.grad_norm), True),
    ]
    for name, title in _OF_PAIRS.items():
        measured = [*series("line", attrgetter(name)), *evaluated("dots", attrgetter(f"eval_{name}"), ", evaluation")]
        if any(one.points for one in measured):
            plots.append(Chart(title, plots[0].caption, measured, name == "reward_accuracy"))
    for source in dict.fromkeys(source for run in runs for line in run.lines for source in line.eval_sources):
        of_source = evaluated("line", partial(_loss_on, source))
        plots.append(Chart("Evaluation loss", source, of_source, False))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"bytes": format_bytes, "seconds": format_seconds}
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    return template.render(runs=runs, labels=labels, plots=plots, frame=charts, devices=list(map(_devices, runs)))


def _loss_on(source: str, line: Evaluated) -> float | None:
    return line.eval_sources.get(source)


def _estimated_speed(run: RunFiles) -> list[charts.Point]:
    if not run.lines or run.plan.step_seconds < 1e-9:
        return []
    speed = fmean(line.tokens for line in run.lines) / run.plan.step_seconds
    return [(run.lines[0].step, speed), (run.lines[-1].step, speed)]


def _devices(run: RunFiles) -> list[_Device]:
    measured = {one.rank: one for one in run.audit.ranks}
    total = sum(one.tokens for one in run.audit.ranks) or 1
    return [
        _Device(planned, own := measured.get(planned.rank), 1 / len(run.plan.devices), own.tokens / total if own else 0)
        for planned in run.plan.devices
    ]
