"""Ways to stop a real run and start it again, on each rank."""

import itertools
import os
import shutil
import signal
import weakref
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import launcher
from launcher.reporting import trackers
from launcher.training import run as training_run
from launcher.training import teacher_pass
from launcher.training.trainer import Trainer
from tests.support import reference, tiny

FIXTURES = Path(__file__).parent.parent / "fixtures"
# The first is what the cases train on, so that some of its targets become the likeliest.
OTHER_DATA = {"seen": tiny.documents(23, 9, 40), "unseen": tiny.documents(48, 3, 19, 27, seed=3)}


def _before_steps(act):
    train = Trainer.train
    return patch.object(
        Trainer, "train", lambda trainer, step, *rest: act(trainer, step) or train(trainer, step, *rest)
    )


def _signal_in(is_the_step, number=signal.SIGUSR1):
    """To the last rank alone."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    return _before_steps(lambda _, step: signal.raise_signal(number) if is_last and is_the_step(step) else None)


@contextmanager
def stop_at_even_steps():
    with _signal_in(lambda step: step % 2 == 0 and step < 12):
        yield


def _run_folder(overrides):
    return Path([word for word in overrides if word.startswith("output.dir=")][-1].partition("=")[2])


@contextmanager
def _broken_at(*steps):
    """Trains unbroken into `unbroken`, and then with stops. Yields the steps that it stopped at."""
    train, stops = launcher.train, []

    def train_with_stops(recipe, overrides, **options):
        train(recipe, [*overrides, f"output.dir={_run_folder(overrides).with_name('unbroken')}"], **options)
        for step, number in zip(steps, (signal.SIGTERM, signal.SIGUSR2), strict=False):
            try:
                with _signal_in(step.__eq__, number):
                    train(recipe, overrides, **options)
            except launcher.Stopped as stop:
                stops.append((stop.step, stop.cause, stop.exit_code))
        return train(recipe, overrides, **options)

    with patch.object(launcher, "train", train_with_stops):
        yield stops


def broken_once():
    return _broken_at(4)


def broken_twice():
    return _broken_at(3, 4)


@contextmanager
def broken_after_an_overflow():
    """Yields the loss scale of each step, of both runs."""
    scales = []

    def overflow(trainer, step):
        scales.append(trainer.loss_scale.value)
        if step == 2:
            hook = trainer.engine.training_model.layers[0].register_forward_hook(lambda *args: spoil(args[2], hook))

    def spoil(output, hook):
        hook.remove()
        output.register_hook(lambda gradient: gradient * torch.inf)

    with _before_steps(overflow), _broken_at(4):
        yield scales


@contextmanager
def _instead(run):
    train = launcher.train
    with patch.object(launcher, "train", lambda recipe, overrides, **options: run(train, overrides, options)):
        yield


def lengthened_on_zero3():
    """Three steps, and then the case's own number under zero3."""

    def run(train, overrides, options):
        folder = train(None, [*overrides, "train.steps=3"], **options)
        if dist.get_rank() == 0:
            shutil.copytree(folder / "model", folder.with_name("first model"))
        train(None, [*overrides, "strategy=zero3"], **options)

    return _instead(run)


def a_step_at_each_degree():
    """Of expert parallelism, and the last under another engine."""

    def run(train, overrides, options):
        layouts = [[f"strategy.expert_parallel={degree}"] for degree in (2, 4, 1, 2)]
        for steps, layout in enumerate([*layouts, ["strategy=zero3"]], 1):
            train(None, [*overrides, *layout, f"train.steps={steps}"], **options)

    return _instead(run)


def tracked_with_a_stop():
    def run(train, overrides, options):
        trackers.PATIENCE_SECONDS |= {"finished": 600, "stopped": 600}  # On a busy machine, they start slowly.
        with suppress(launcher.Stopped), _signal_in(lambda step: step == 2):
            train(None, overrides, **options)
        train(None, overrides, **options)

    return _instead(run)


def from_format_1():
    def run(train, overrides, options):
        folder = _run_folder(overrides)
        shutil.copytree(FIXTURES / "format-1", folder.parent, dirs_exist_ok=True)
        train(folder / "recipe.yaml", [f"output.dir={folder}"], **options)

    return _instead(run)


def from_format_1_of_an_image_text_model():
    """The fixture of the case's architecture has taken one step. Its checkpoint is exported, and it takes two more."""

    def run(train, overrides, options):
        case = _run_folder(overrides).parent
        name = next(word for word in overrides if word.startswith("model.name=")).rpartition("/")[2].partition("-")[0]
        folder = case / "fixture" / name / "run"
        if dist.get_rank() == 0:
            shutil.copytree(FIXTURES / "format-1-image-text", case / "fixture")
            launcher.export(folder, case / "first step", merge=True)
        dist.barrier()
        train(folder / "recipe.yaml", [f"output.dir={folder}", "train.steps=3", overrides[-1]], **options)

    return _instead(run)


def from_format_1_of_jamba():
    """The fixture has taken one step, and takes two more."""

    def run(train, overrides, options):
        folder = _run_folder(overrides).parent / "fixture" / "run"
        if dist.get_rank() == 0:
            shutil.copytree(FIXTURES / "format-1-jamba", folder.parent)
        dist.barrier()
        train(folder / "recipe.yaml", [f"output.dir={folder}", "train.steps=3", overrides[-1]], **options)

    return _instead(run)


def with_a_draft_layer():
    """The case's Mamba in bf16 but for `A_log`, with a layer after its last and a mask that is no longer stored."""

    def run(train, overrides, options):
        base = _run_folder(overrides).with_name("base")
        if dist.get_rank() == 0:
            file = shutil.copytree(overrides[0].removeprefix("model.name="), base) / "model.safetensors"
            stored = {key: one + 1e-4 if "A_log" in key else one.bfloat16() for key, one in load_file(file).items()}
            stored |= {"backbone.layers.3.draft.weight": torch.randn(4), "backbone.layers.0.mixer.mask": torch.ones(4)}
            save_file(stored, file, {"format": "pt"})
        dist.barrier()
        train(None, [*overrides, f"model.name={base}", "model.other_base=true"], **options)

    return _instead(run)


def from_an_adapter_on_the_tower_too():
    def run(train, overrides, options):
        adapter = _run_folder(overrides).with_name("adapter")
        if dist.get_rank() == 0:
            model = reference.load(overrides[0].removeprefix("model.name="))
            model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"]))
            for name, parameter in model.named_parameters():
                if "lora_B" in name:
                    torch.nn.init.normal_(parameter, std=0.05)
            model.save_pretrained(adapter)
        dist.barrier()
        train(None, [*overrides, f"model.adapter={adapter}"], **options)

    return _instead(run)


@contextmanager
def _counting_scores():
    """Yields the pairs that each call scored, and how many earlier models were alive at each load."""
    seen, score, load, models = {"scored": [], "alive": []}, Trainer.score, training_run.load_trainer, []

    def counted_score(trainer, sequences, batch):
        seen["scored"][-1] += sum(map(len, batch)) // 2
        return score(trainer, sequences, batch)

    def counted_load(*args):
        seen["alive"].append(sum(model() is not None for model in models))
        trainer = load(*args)
        models.append(weakref.ref(next(trainer.engine.model.parameters())))
        return trainer

    def start():
        seen["scored"].append(0)
        models.clear()

    with patch.object(Trainer, "score", counted_score), patch.object(training_run, "load_trainer", counted_load):
        yield seen, start


@contextmanager
def scored_in_parts():
    """Stopped while scoring, then one step, then the rest on other layouts with no cache; then a second run."""
    with _counting_scores() as (seen, start):

        def run(train, overrides, options):
            folder = _run_folder(overrides)

            def attempt(number, *more):
                start()
                with patch.dict(os.environ, SHARDFIT_CACHE=str(folder.with_name(f"cache{number}"))):
                    train(None, [*overrides, *more], **options)

            score = Trainer.score

            def interrupted(*args):
                signal.raise_signal(signal.SIGUSR1)
                return score(*args)

            with suppress(launcher.Stopped), patch.object(Trainer, "score", interrupted):
                attempt(0, "train.steps=2")
            attempt(1, "train.steps=2")
            attempt(2, "train.steps=3", "strategy=zero3")
            attempt(3, "strategy=pipeline")
            attempt(2, "train.steps=3", "objective.beta=0.5", f"output.dir={folder.with_name('other')}")

        with _instead(run):
            yield seen


@contextmanager
def _with_reference(make):
    with _counting_scores() as (seen, start):

        def run(train, overrides, options):
            folder = _run_folder(overrides).with_name("reference model")
            if dist.get_rank() == 0:
                make(folder, [word for word in overrides if word.startswith("model.name=")][-1].partition("=")[2])
            dist.barrier()
            start()
            train(None, [*overrides, f"objective.reference={folder}"], **options)

        with _instead(run):
            yield seen


def against_another_model():
    def make(folder, base):
        model = reference.load(base)
        for parameter in model.parameters():
            parameter.data *= 0.9
        model.save_pretrained(folder)

    return _with_reference(make)


def against_an_adapter():
    return _with_reference(partial(tiny.save_adapter, lora_dropout=0.5, use_rslora=True))


@contextmanager
def taught_in_parts():
    """Unbroken; then stopped and killed in the teacher's pass, and stopped in training; then another run of a sweep.

    Yields the targets that the teacher computed in each start, and whether it was alive when the student was loaded.
    """
    seen, teachers = {"targets": [], "alive": []}, []
    mean_loss, load = Trainer.mean_loss, training_run.load_trainer

    def run(train, overrides, options):
        folder = _run_folder(overrides)

        def attempt(*more, in_batch=lambda number: None):
            seen["targets"].append(0)
            numbers = itertools.count(1)

            def counted(trainer, sequences, batch):
                loss = mean_loss(trainer, sequences, batch)
                if trainer.engine.setup.plan.is_forward_only:
                    teachers.append(weakref.ref(next(trainer.engine.model.parameters())))
                    in_batch(next(numbers))
                    seen["targets"][-1] += sequences.targets(batch)
                return loss

            with suppress(launcher.Stopped), patch.object(Trainer, "mean_loss", counted):
                train(None, [*overrides, *more], **options)

        def kill(number):
            """Ends the job after the second batch's states are written, and before they are committed."""
            if number == 2:
                raise launcher.Stopped("SIGKILL")

        attempt(f"output.dir={folder.with_name('unbroken')}", f"objective.store={folder.with_name('other store')}")
        attempt(in_batch=lambda number: signal.raise_signal(signal.SIGUSR1))
        with patch.object(teacher_pass, "_COMMIT_SECONDS", 0):
            attempt(in_batch=kill)
        with _signal_in(lambda step: step == 2):
            attempt()
        attempt()
        sweep = ["objective.temperature=2", "train.steps=1", "strategy=pipeline"]
        attempt(*sweep, f"output.dir={folder.with_name('sweep')}")

    def checked_load(*args):
        seen["alive"].append(any(teacher() is not None for teacher in teachers))
        return load(*args)

    with _instead(run), patch.object(training_run, "load_trainer", checked_load):
        yield seen


@contextmanager
def evaluated():
    """Trains on the plainest layout, and evaluates on the case's own: on the held-out data, or on two other files."""
    scores = {}

    def run(train, overrides, options):
        layout, folder = [word for word in overrides if word.startswith("strategy")], _run_folder(overrides)
        train(None, [word for word in overrides if word not in layout], **options)
        if not any(word.startswith("data.eval_path") for word in overrides):
            files = [folder.with_name(f"{name}.jsonl") for name in OTHER_DATA]
            for file, documents in zip(files, OTHER_DATA.values(), strict=True) if dist.get_rank() == 0 else ():
                tiny.write_jsonl(file, documents)
            dist.barrier()
            layout.append(f"data.path=[{files[0]},{files[1]}]")
        scores.update(launcher.evaluate(folder, layout, **options))

    with _instead(run):
        yield scores


def with_a_weighted_source():
    """The case's data, and as much again of a source of two documents."""

    def run(train, overrides, options):
        small = _run_folder(overrides).with_name("small.jsonl")
        if dist.get_rank() == 0:
            tiny.write_jsonl(small, tiny.documents(21, 34, seed=2))
        dist.barrier()
        sources = f"[{{path: {small.with_name('data.jsonl')}, weight: 1}}, {{path: {small}, weight: 1}}]"
        train(
            None,
            [*overrides, f"data.path={sources}", f"data.eval_path=[{small.with_name('eval.jsonl')},{small}]"],
            **options,
        )

    return _instead(run)


@contextmanager
def stopped_by_a_callback():
    """Yields the events, up to a stop at the second evaluation and after it, and the state of the run in between."""
    seen = {"events": []}

    def note(event):
        seen["events"].append((event.kind, event.step))
        if (event.kind, event.step) == ("evaluation", 2):
            event.stop()

    def run(train, overrides, options):
        folder = train(None, overrides, **options, on_step=note, on_evaluation=note, on_save=note)
        seen["between"] = launcher.list_runs(folder)[0] | {"has_model": (folder / "model").is_dir()}
        dist.barrier()
        train(None, overrides, **options, on_step=None if dist.get_rank() else note)

    with _instead(run):
        yield seen
