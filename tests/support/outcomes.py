"""A tiny training run and its comparison with the reference. scripts/gpu-check uses this, so it needs no pytest."""

import itertools
import json
import re
import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from launcher.runs.folder import RunFolder
from tests.support import feedback, image_data, images, pairs, questions, reference, rollouts, teaching, tiny
from tests.support.image_families import FAMILIES
from tests.support.tokenizer import make_tokenizer

LEARNING_RATE = 0.2
# Unequal in length, and such that an epoch's last step is short, packed or not.
MIXED = (23, 9, 40, 5, 31, 2, 17, 38, 12, 27)
# In 16 bits, a run may be this many times as far from fp32 as plain transformers is in the same type.
ROUNDING_MULTIPLE = 2
# Routing biases that their models freeze, and that `from_pretrained` marks as trainable.
_FROZEN = ("expert_bias", "e_score_correction_bias")


@dataclass(frozen=True)
class Case:
    ranks: int
    overrides: str
    architecture: str = "llama"
    method: str = "full"
    packing: bool = False
    sizes: tuple = MIXED
    batch_size: int = 4
    steps: int = 3
    # The default is 48, or with images the length that the family needs.
    max_length: int | None = None
    eval_sizes: tuple = ()
    has_tokenizer: bool = False
    repeats: int = 1
    recipe: str | None = None
    # The name of a context manager in one of the worker's modules of probes, to run around the training on each rank.
    probe: str = ""
    # cpu, cuda, or simulated.
    device: str = "cpu"
    # With these, the data is pairs of such sizes, and so is that for evaluation.
    pairs: tuple = ()
    # With these, the data is rated replies of such sizes and labels, and so is that for evaluation.
    rated: tuple = ()
    # With these, the run is GRPO, and its data is prompts of such lengths. With images, the lengths are in letters.
    prompts: tuple = ()
    # With this, `architecture` is one of `FAMILIES`, and the data has images. `sizes` is then unused.
    images: bool = False
    # With this, the run measures task metrics on the questions in `questions.py`. One is the function of this name.
    metric: str = ""
    # With this, the run distils from a teacher of this kind; see `teaching.save_teacher`.
    teacher: str = ""
    learning_rate: float = LEARNING_RATE
    # Keeps the case in the default tier, where the others of its test are slow.
    core: bool = field(default=False, compare=False)

    def __post_init__(self):
        if self.max_length is None:
            object.__setattr__(self, "max_length", FAMILIES[self.architecture].max_length if self.images else 48)

    @property
    def vision(self):
        return ["frozen", *re.findall(r"method\.vision=(\w+)", self.overrides)][-1]

    @property
    def needs_torchvision(self):
        return self.images and FAMILIES[self.architecture].needs_torchvision

    @property
    def launch(self):
        """Cases with the same value can share their processes."""
        return self.ranks, self.device, bool(re.search(r"train\.(liger|triton)=true", self.overrides))

    @property
    def dtype(self):
        asked = re.findall(r"train\.precision=(bf16|fp16|fp32)", self.overrides)
        precision = asked[-1] if asked else "fp32" if self.device == "cpu" else "bf16"
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]

    def __str__(self):
        parts = [f"{self.ranks}", self.architecture, self.method, "packed" * self.packing, self.probe, self.recipe]
        parts += [self.metric, self.teacher and f"taught-by-{self.teacher}"]
        parts += ["images"] if self.images else []
        parts += [] if self.device == "cpu" else [self.device]
        return "-".join(part for part in [*parts, *self.overrides.split()] if part)


class Inputs:
    """Makes the cases' models and adapters in `folder`, each once."""

    def __init__(self, folder):
        self._folder = folder
        self._made = set()

    def model(self, case):
        """Its values are exact in the case's type, as a published checkpoint's are."""
        if case.images:
            folder = self._folder / f"{case.architecture}-{case.dtype}-images"
            return self._once(folder, lambda: images.save_image_model(folder, case.architecture, case.dtype))
        folder = self._folder / f"{case.architecture}-{case.dtype}"
        # In 16 bits a near tie between two experts falls either way, and one such token outweighs all rounding.
        changes = {} if case.dtype == torch.float32 else tiny.EVERY_EXPERT.get(case.architecture, {})
        return self._once(folder, lambda: tiny.save_model(folder, case.architecture, exact_in=case.dtype, **changes))

    def adapter(self, case):
        on_experts = "method.experts=true" in case.overrides
        variants = {f"use_{name}": True for name in ("dora", "rslora") if f"method.{name}=true" in case.overrides}
        name = "-".join([f"{case.architecture}-{case.dtype}-adapter{'-on-experts' * on_experts}", *variants])
        if case.images:
            folder = self._folder / f"{name}-images-{case.vision}"
            options = {"vision": case.vision, "on_experts": on_experts, **variants}
            return self._once(
                folder, lambda: images.save_image_adapter(folder, self.model(case), case.dtype, **options)
            )
        folder = self._folder / name
        return self._once(
            folder, lambda: tiny.save_adapter(folder, self.model(case), case.dtype, on_experts, **variants)
        )

    def teacher(self, case):
        student = self.model(case)
        folder = self._folder / f"teacher-{case.teacher}-of-{student.name}"
        return self._once(folder, lambda: teaching.save_teacher(folder, case.teacher, student, case.dtype))

    def _once(self, folder, make):
        if folder not in self._made:
            make()
            self._made.add(folder)
        return folder

    def prepare(self, case, folder):
        """Write a case's data in `folder`. Returns its outcome, still to come, and the overrides that train it."""
        folder.mkdir(exist_ok=True)
        adapter = None if case.method == "full" else self.adapter(case)
        outcome = Outcome(case, self.model(case), adapter, folder / "run")
        if case.has_tokenizer and not case.images:
            outcome.model = shutil.copytree(outcome.model, folder / "model", dirs_exist_ok=True)
            make_tokenizer().save_pretrained(outcome.model)
        sizes = case.pairs or case.rated or case.prompts or case.sizes
        settings = {
            "model.name": outcome.model,
            "model.adapter": adapter or "null",
            "method": case.method,
            "data.path": _write_data(outcome, folder / "data.jsonl", sizes, repeats=case.repeats),
            "data.max_length": case.max_length,
            "data.packing": case.packing,
            "data.shuffle": False,
            "train.batch_size": case.batch_size,
            "train.steps": case.steps,
            "train.clip": "null",
            "optimizer.name": "sgd",
            "optimizer.lr": case.learning_rate,
            "optimizer.schedule": "constant",
            "optimizer.warmup": 0,
            "output.dir": outcome.run,
        }
        if case.eval_sizes:
            settings["data.eval_path"] = _write_data(outcome, folder / "eval.jsonl", case.eval_sizes, seed=1)
        if case.teacher:
            outcome.teacher = self.teacher(case)
            settings |= {"objective": "distill", "objective.teacher": outcome.teacher}
        if case.prompts:
            settings |= rollouts.overrides(outcome)
        if case.metric:
            settings |= questions.overrides(case, folder)
        return outcome, [f"{key}={value}" for key, value in settings.items()] + case.overrides.split()


def _write_data(outcome, path, sizes, seed=0, repeats=1):
    case = outcome.case
    if case.prompts:
        return rollouts.write_prompts(path, sizes, case.images, seed)
    if case.rated:
        return tiny.write_jsonl(path, feedback.rows(*sizes, seed=seed) * repeats)
    if not case.images:
        make = pairs.pairs if case.pairs else tiny.documents
        return tiny.write_jsonl(path, make(*sizes, seed=seed) * repeats)
    if case.pairs:
        image_data.write_pairs(path, sizes, seed)
    else:
        length = case.max_length if case.packing else FAMILIES[case.architecture].max_length
        image_data.write_conversations(path, images.load_processor(outcome.model), length, case.packing, seed)
    return tiny.write_jsonl(path, tiny.read_jsonl(path) * repeats)


@dataclass
class Outcome:
    case: Case
    model: Path
    adapter: Path | None
    run: Path
    errors: list = field(default_factory=list)
    probed: list = field(default_factory=list)
    teacher: Path | None = None

    def mean_loss(self, dtype=torch.float32):
        """Return the reference's loss, as a function of a model and some documents."""
        if not self.teacher:
            return reference.mean_loss
        teacher = teaching.load_teacher(self.teacher, dtype)
        return partial(teaching.mean_loss, teacher=teacher, **teaching.settings_of(self.case))

    @property
    def metrics(self):
        assert not any(self.errors), self.errors[0]
        return tiny.read_jsonl(self.run / "metrics.jsonl")

    def json(self, name):
        return json.loads((self.run / name).read_text())

    def start(self, dtype=torch.float32):
        return self._with_vision_frozen(
            reference.load(self.model, self.adapter, self.case.method == "qlora", dtype=dtype)
        )

    def _with_vision_frozen(self, model):
        """An adapter needs no freezing, since it already names what trains."""
        return images.freeze_vision(model, self.case.vision) if self.case.images and not self.adapter else model

    def result(self):
        if not self.adapter:
            return self._with_vision_frozen(reference.load(self.run / "model"))
        return reference.load(self.model, self.run / "model", self.case.method == "qlora")

    def examples(self, file="data.jsonl"):
        """Return the case's documents or pairs as the reference takes them. `file` is read only with images."""
        case = self.case
        if not case.images:
            return pairs.pairs(*case.pairs) if case.pairs else tiny.documents(*case.sizes)
        read = image_data.read_pairs if case.pairs else image_data.read_documents
        return read(self.run.parent / file, images.load_processor(self.model))

    def steps(self):
        case = self.case
        batches = reference.batches(self.examples(), case.batch_size, case.packing and case.max_length)
        return list(itertools.islice(batches, case.steps))

    def assert_equals_one_process(self, optimizer=None, clip=None):
        """Returns the reference model, trained."""
        metrics, model = self.metrics, self.start()
        before = reference.trainable(model)
        made = optimizer(model) if optimizer else torch.optim.SGD(model.parameters(), LEARNING_RATE)
        expected = reference.train(model, self.steps(), made, clip, self.mean_loss())
        assert [line["step"] for line in metrics] == list(range(1, self.case.steps + 1))
        for found, right in zip(metrics, expected, strict=True):
            assert (found["tokens"], found["targets"]) == (right["tokens"], right["targets"])
            assert abs(found["loss"] - right["loss"]) <= 1e-5, (found, right)
            assert abs(found["grad_norm"] - right["grad_norm"]) <= 1e-5 * right["grad_norm"], (found, right)
        after = reference.trainable(model)
        assert max((after[name] - before[name]).abs().max() for name in after) > 1e-3
        torch.testing.assert_close(reference.trainable(self.result()), after, atol=1e-5, rtol=0)
        return model

    def errors_against_fp32(self):
        """How far the weights are from fp32's, as a share of how far those moved: ours, and plain transformers'."""
        model, dtype = self.start(), self.case.dtype
        taken = [(line, step) for line, step in zip(self.metrics, self.steps(), strict=True) if "skipped" not in line]
        before, steps = reference.trainable(model), [step for _, step in taken]
        expected = reference.train(
            model, steps, torch.optim.SGD(model.parameters(), LEARNING_RATE), None, self.mean_loss()
        )
        for (found, _), right in zip(taken, expected, strict=True):
            assert abs(found["loss"] - right["loss"]) <= torch.finfo(dtype).eps * right["loss"], (found, right)
        exact = reference.trainable(model)
        plain = reference.train_in_16_bits(self.start(dtype), before, steps, LEARNING_RATE, self.mean_loss(dtype))
        return movement_error(before, self._unrounded_weights(before), exact), movement_error(before, plain, exact)

    def assert_follows_fp32(self):
        """For a run in 16 bits. Returns its error and plain transformers' own."""
        ours, plain = self.errors_against_fp32()
        assert ours < ROUNDING_MULTIPLE * plain, f"off by {ours:.2%}, where plain transformers is off by {plain:.2%}"
        return ours, plain

    def _unrounded_weights(self, before):
        """From the last checkpoint, since a model trained in full is saved in 16 bits."""
        if "method.experts=true" in self.case.overrides or (self.case.images and self.adapter):  # It is saved in fp32.
            return reference.trainable(self.result())
        saved, weights = RunFolder(self.run).checkpoints.newest_whole(False).tensors(), {}
        is_pure = "bf16-pure" in self.case.overrides
        kinds = ["weights", "compensation"] if is_pure else ["weights"]
        for name, value in before.items():
            key = name.removeprefix("base_model.model.").replace(".default.", ".")
            is_unused = tiny.BESIDE_THE_TEXT.search(key) and not self.case.images
            if is_unused or key.endswith(_FROZEN):  # Never trained, and so never saved.
                weights[name] = value
                continue
            weights[name] = sum(saved.read(f"{kind}/{key}", range(value.numel())) for kind in kinds).view_as(value)
            if is_pure:  # Loading rounds an adapter that was stored in fp32, which is no part of its movement.
                weights[name] += value - value.bfloat16()
        return weights

    def assert_holds_its_share(self, model):
        """`model` is the reference. Each rank's audit must show its share of those bytes, and of the tokens."""
        audit, plan = self.json("audit.json"), self.json("plan.json")
        layout, tokens = plan["layout"], sum(line["tokens"] for line in self.metrics)
        assert audit["ok"]
        assert sum(rank["tokens"] for rank in audit["ranks"]) == tokens * layout["pipeline"]
        assert layout["shard"] * layout["pipeline"] > 1 or plan["strategy"] == "ddp" or self.case.ranks == 1
        for rank in audit["ranks"]:
            held = reference.parameters_on_stage(model, plan["device_map"], rank["rank"] % layout["pipeline"])
            share = sum(parameter.nbytes for parameter in held) / layout["shard"]
            # A shard may be padded by a row. A 4-bit weight has a scale for every 32 bytes, and 64 bytes of its own,
            # as each expert does.
            padding = sum(parameter.nbytes / len(parameter) for parameter in held) * (layout["shard"] > 1)
            scales = sum(p.nbytes / 32 + 64 for p in held if p.dtype == torch.uint8) / layout["shard"]
            scales += 64 * 3 * sum(map(len, audit["expert_load"].values())) * (self.case.method == "qlora")
            assert share <= rank["weights_bytes"] <= share + padding + scales
            assert 0 < rank["busy"] <= 1


def movement_error(before, found, expected):
    found, expected = (
        torch.cat([(one[name] - before[name]).flatten() for name in before]) for one in (found, expected)
    )
    return float((found - expected).norm() / expected.norm())


def assert_moved_alike(before, found, expected, within):
    assert movement_error(before, found, expected) < within
