"""The HTML report of one or more runs. The page has no script and fetches nothing, and every value is escaped."""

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
from launcher.reporting.standings import Standing, winner_lines
from launcher.reporting.worst_replies import worst_replies
from launcher.utils.units import format_bytes, format_seconds

_PREFERENCE_METRICS = {
    "reward_margin": "Reward margin",
    "reward_accuracy": "Reward accuracy",
    "chosen_logp": "Log-probability of chosen replies",
    "rejected_logp": "Log-probability of rejected replies",
    "desirable_reward": "Reward of desirable replies",
    "undesirable_reward": "Reward of undesirable replies",
    "kl_baseline": "KL baseline",
    "kl": "KL from the teacher",
}


@dataclass(frozen=True)
class _Device:
    planned: PlannedDevice
    measured: MeasuredDevice | None
    # `planned_share` is the fraction of the run's tokens that this device was expected to process (1 / number of
    # devices). `share` is the fraction that it actually processed.
    planned_share: float
    share: float


def render_report(runs: list[RunFiles], standings: list[Standing] | None = None) -> str:
    """Return the page. `standings` holds each run's scores and its rank in its sweep."""
    labels = list(run_names({run.path: run.record.model_dump() for run in runs}).values())
    standings = standings or [Standing() for _ in runs]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"bytes": format_bytes, "seconds": format_seconds}
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    devices = list(map(_devices, runs))
    rows = [{"name": label} | standing.as_json() for label, standing in zip(labels, standings, strict=True)]
    return template.render(
        runs=runs,
        labels=labels,
        standings=standings,
        winners=winner_lines(rows),
        metrics=_task_metrics(runs),
        plots=_plots(runs, labels),
        frame=charts,
        worst=list(map(worst_replies, runs)),
        devices=devices,
    )


def _task_metrics(runs: list[RunFiles]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.record.scoring.metrics))


def _plots(runs: list[RunFiles], labels: list[str]) -> list[Chart]:
    def series(style: str, value: Callable[[StepLine], float | None]) -> list[Series]:
        """Return one chart line per run, for the training metric that `value` reads from a step's metrics."""
        by_run = [[(line.step, y) for line in run.lines if (y := value(line)) is not None] for run in runs]
        return [Series(at, labels[at], style, points) for at, points in enumerate(by_run)]

    def evaluated(style: str, value: Callable[[Evaluated], float | None], suffix: str = "") -> list[Series]:
        """Return one chart line per run for an evaluation metric, starting with the evaluation before training."""
        lines_by_run = [filter(None, [run.baseline, *run.lines]) for run in runs]
        by_run = [[(line.step, y) for line in lines if (y := value(line)) is not None] for lines in lines_by_run]
        return [Series(at, labels[at] + suffix, style, points) for at, points in enumerate(by_run)]

    estimates = [Series(at, f"{labels[at]}, estimated", "dashes", _estimated_speed(run)) for at, run in enumerate(runs)]
    evaluations = evaluated("dots", lambda line: line.eval_loss, ", evaluation")
    has_evaluations = any(curve.points for curve in evaluations)
    losses = [*series("line", lambda line: line.loss), *evaluations]
    speeds = [*series("line", lambda line: line.tokens / line.seconds), *estimates]
    plots = [
        Chart("Loss", "rings: evaluation" if has_evaluations else "", losses, from_zero=False),
        Chart("Learning rate", "", series("line", lambda line: line.lr), from_zero=True),
        Chart("Tokens per second", "dashed: the plan's estimate", speeds, from_zero=True),
        Chart("Gradient norm", "before clipping", series("line", lambda line: line.grad_norm), from_zero=True),
    ]
    for position, metric in enumerate(_task_metrics(runs), 1):
        scores = evaluated("line marked", partial(_score_by, metric))
        is_never_negative = all(y >= 0 for curve in scores for _, y in curve.points)
        plots.insert(position, Chart(metric, "on held-out prompts; higher is better", scores, is_never_negative))
    for name, title in _PREFERENCE_METRICS.items():
        measured = [*series("line", attrgetter(name)), *evaluated("dots", attrgetter(f"eval_{name}"), ", evaluation")]
        if any(curve.points for curve in measured):
            plots.append(Chart(title, plots[0].caption, measured, from_zero=name == "reward_accuracy"))
    for source in dict.fromkeys(source for run in runs for line in run.lines for source in line.eval_sources):
        of_source = evaluated("line", partial(_loss_on, source))
        plots.append(Chart("Evaluation loss", source, of_source, from_zero=False))
    return plots


def _score_by(metric: str, line: Evaluated) -> float | None:
    return line.eval_figures.get(metric)


def _loss_on(source: str, line: Evaluated) -> float | None:
    return line.eval_sources.get(source)


def _estimated_speed(run: RunFiles) -> list[charts.Point]:
    if not run.lines or run.plan.step_seconds < 1e-9:
        return []
    speed = fmean(line.tokens for line in run.lines) / run.plan.step_seconds
    return [(run.lines[0].step, speed), (run.lines[-1].step, speed)]


def _devices(run: RunFiles) -> list[_Device]:
    by_rank = {device.rank: device for device in run.audit.ranks}
    total = sum(device.tokens for device in run.audit.ranks) or 1
    devices = []
    for planned in run.plan.devices:
        measured = by_rank.get(planned.rank)
        share = measured.tokens / total if measured else 0
        devices.append(_Device(planned, measured, planned_share=1 / len(run.plan.devices), share=share))
    return devices
