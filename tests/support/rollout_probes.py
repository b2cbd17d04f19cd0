"""Context managers that run around a case of GRPO on each rank."""

import json
import math
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

import launcher
from launcher.errors import RunFailed
from launcher.training.sampling.groups import GroupSampler
from tests.support import reference, resuming, rollouts, tiny

# How far a made-up server's log-probabilities are from the true ones.
GAP = 0.02
_FAILING = """
def raising(flat):
    return [1 / (not is_flat) for is_flat in flat]

def infinite(flat):
    return [float("inf") if is_flat else 0 for is_flat in flat]

def constant(flat):
    return [0.5] * len(flat)
"""


def _settings(overrides):
    return dict(word.split("=", 1) for word in overrides)


def _after(prepare):
    """Call `prepare` with the case's settings on the first rank, and then train with the overrides that it returns."""

    def run(train, overrides, options):
        more = prepare(_settings(overrides)) if dist.get_rank() == 0 else None
        train(None, [*overrides, *(more or [])], **options)

    return resuming._instead(run)


@contextmanager
def killed_in_step_4():
    """Trains unbroken, and then with a failure that saves nothing. Yields every step that sampled its replies."""
    steps, sampled = [], GroupSampler.sampled

    def fail(trainer, step):
        if step == 4:
            raise RunFailed("killed")

    def run(train, overrides, options):
        train(None, [*overrides, f"output.dir={resuming._run_folder(overrides).with_name('unbroken')}"], **options)
        with suppress(RunFailed), resuming._before_steps(fail):
            train(None, overrides, **options)
        train(None, overrides, **options)

    def recorded(sampler, step, *rest):
        steps.append(step)
        return sampled(sampler, step, *rest)

    with patch.object(GroupSampler, "sampled", recorded), resuming._instead(run):
        yield steps


def with_a_penalty():
    def prepare(settings):
        folder = shutil.copytree(settings["model.name"], Path(settings["output.dir"]).with_name("penalised"))
        config = {"repetition_penalty": 5.0, "suppress_tokens": list(range(0, tiny.VOCABULARY, 2))}
        (folder / "generation_config.json").write_text(json.dumps(config))
        return [f"model.name={folder}", "model.other_base=true"]

    return _after(prepare)


def _with_log_probs(gap):
    def prepare(settings):
        prompts = [row["prompt_ids"] for row in tiny.read_jsonl(Path(settings["data.path"]))]
        lines = rollouts.fixed_replies(prompts[: int(settings["train.batch_size"])])
        model = reference.load(settings["model.name"], settings["model.adapter"]).eval()
        for number, line in enumerate(lines):
            with torch.no_grad():
                true = rollouts.log_probs(model, line).tolist()
            line["log_probs"] = [value + gap * (-1) ** (at + number) for at, value in enumerate(true)]
            if number == 0:  # This token's ratio is 4, which is past the cap.
                line["log_probs"][2] = true[2] - math.log(4)
        rollouts.write_replies(Path(settings["output.dir"]), 1, lines)

    return _after(prepare)


def with_a_servers_log_probs():
    return _with_log_probs(GAP)


def with_wrong_log_probs():
    return _with_log_probs(1)


@contextmanager
def with_each_failure():
    """Yields the errors of three bad rewards, and of a learning rate that ruins the model."""
    errors = []

    def run(train, overrides, options):
        file = resuming._run_folder(overrides).with_name("failing.py")
        if dist.get_rank() == 0:
            file.write_text(_FAILING)
        attempts = [[f"objective.reward={file}:{name}"] for name in ("raising", "infinite", "constant")]
        for changes in [*attempts, ["method=full", "model.adapter=null", "optimizer.lr=300", "train.steps=1"]]:
            try:
                train(None, [*overrides, *changes], restart=True, **options)
            except launcher.ShardfitError as error:
                errors.append(error.describe())

    with resuming._instead(run):
        yield errors
