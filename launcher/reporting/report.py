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
# For each of GRPO's figures, the title and the caption of its chart.
_ROLLOUT_METRICS = {
    "reward": ("Reward", "of the sampled replies"),
    "reply_length": ("Reply length", "in tokens"),
    "cut_share": ("Replies cut off", "the share that reached objective.max_new_tokens"),
    "no_signal_share": ("Groups with no signal", "the share whose rewards are all equal"),
    "entropy": ("Entropy", "per token of the replies that are trained on"),
    "sampler_gap": ("Gap to the server", "the mean absolute difference in log-probability"),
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
    evaluations = evaluated("dots", _evaluation_loss, ", evaluation")
    has_evaluations = any(curve.points for curve in evaluations)
    losses = [*series("line", lambda line: line.loss), *evaluations]
    speeds = [*series("line", _update_speed), *estimates]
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
    of_rollouts = [
        Chart(title, caption, series("line", attrgetter(name)), from_zero=name != "reward")
        for name, (title, caption) in _ROLLOUT_METRICS.items()
    ]
    plots[:0] = [chart for chart in of_rollouts if any(curve.points for curve in chart.series)]
    for source in dict.fromkeys(source for run in runs for line in run.lines for source in line.eval_sources):
        of_source = evaluated("line", partial(_loss_on, source))
        plots.append(Chart("Evaluation loss", source, of_source, from_zero=False))
    return plots


def _evaluation_loss(line: Evaluated) -> float | None:
    """GRPO's evaluation loss is only minus its held-out reward, which has a chart of its own."""
    reward = line.eval_figures.get("reward")
    return None if reward is not None and line.eval_loss == -reward else line.eval_loss


def _update_speed(line: StepLine) -> float:
    return line.tokens / max(line.seconds - line.sampling_seconds, 1e-9)


def _score_by(metric: str, line: Evaluated) -> float | None:
    return line.eval_figures.get(metric)


def _loss_on(source: str, line: Evaluated) -> float | None:
    return line.eval_sources.get(source)


def _estimated_speed(run: RunFiles) -> list[charts.Point]:
    if not run.lines or run.plan.step_seconds < 1e-9:
        return []
    speed = fmean(line.tokens for line in run.lines) / run.plan.step_seconds
    if run.lines[0].reply_length is not None:  # GRPO's plan is for replies of the full length, which few have.
        speed = run.plan.tokens_per_second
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
