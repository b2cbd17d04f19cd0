"""From a request to a plan, or to a job. The cheap checks come first, so that a refusal costs no download."""

import logging
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from launcher.checkpoints.state import check_shapes
from launcher.data.batches import make_rows
from launcher.data.corpus import Corpus, load_corpus
from launcher.data.encoding import Encoder
from launcher.data.readers import Reader, is_at_hand
from launcher.data.survey import Survey
from launcher.disk import explaining_no_room
from launcher.errors import BadInput, Refusal
from launcher.hardware.devices import Hardware
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.layout import Plan
from launcher.model.blueprint import Blueprint
from launcher.model.initial import InitialValues
from launcher.model.source import ModelSource, NoTokenizer, shipped_shape
from launcher.planning.decision import Decision
from launcher.planning.disk import check_room
from launcher.planning.planner import Planner
from launcher.planning.request import Request
from launcher.planning.resumption import find_checkpoint, resumption_notes, wants_restart
from launcher.planning.workload import Workload
from launcher.recipe.saved import decisive_settings, portable_yaml
from launcher.recipe.schema import Recipe
from launcher.reporting.plan import describe_plan
from launcher.reporting.trackers import check_installed
from launcher.training.job import Job
from launcher.training.run_folder import RunFolder
from launcher.training.run_lock import RunLock, check_still_held, is_held_by
from launcher.units import counted, format_seconds

log = logging.getLogger(__name__)

_FEW_STEPS = 20
# How long a network file system may take to show one node what another has written.
_VISIBLE_SECONDS = 15


def open_model(request: Request) -> ModelSource:
    return ModelSource.open(request.recipe.model.name, request.recipe.model.revision, request.trust_remote_code)


def make_plan(request: Request, hardware: Hardware) -> Plan:
    """Needs only the model's config. With the data and a tokenizer at hand, it plans for the real rows."""
    recipe, data = request.recipe, request.recipe.data
    has_data = is_at_hand(data.sources(data.path)) and (not data.eval_path or is_at_hand(data.sources(data.eval_path)))
    source = shipped_shape(recipe.model.name) if recipe.model.revision is None else None
    if source is None or has_data:
        try:
            source = open_model(request)
        except BadInput:
            if source is None:
                raise
    planner, steps = Planner(Blueprint.of(recipe, source)), None
    decision = Decision(planner, recipe, hardware, request.hardware)
    decision.check_layout()
    notes = [f"Assumed: every row has {recipe.data.max_length:,} tokens, since the data is not at hand."]
    if has_data:
        try:
            steps, notes = _plan_for_data(planner, recipe, *_load_data(recipe, planner.blueprint)), []
        except NoTokenizer:
            notes = [notes[0].replace("the data", "the tokenizer")]
    plan = decision.with_advice(decision.plan(steps, request.force))
    return replace(plan, notes=(*plan.notes, *notes))


def plan_without_data(request: Request) -> Plan:
    """The same on every machine, whatever data it has."""
    recipe = request.recipe
    source = (recipe.model.revision is None and shipped_shape(recipe.model.name)) or open_model(request)
    hardware = find_hardware(request.hardware, to_run=False)
    return Decision(Planner(Blueprint.of(recipe, source)), recipe, hardware, request.hardware).plan()


class Preparation:
    """The steps towards a job, which `prepare`, `submit` and `train` each take some of."""

    def __init__(self, request: Request) -> None:
        self.request, self.recipe = request, request.recipe
        if not self.recipe.data.path:
            raise BadInput("no data is named. Add data.path=<a file, a folder or a hub data set>.")
        self.blueprint = Blueprint.of(self.recipe, open_model(request))
        self.revision = self.blueprint.source.repository.revision
        self.planner = Planner(self.blueprint)
        self.steps = self.recipe.train.steps

    def decision(self, hardware: Hardware) -> Decision:
        """Raises the refusals that need no data."""
        decision = Decision(self.planner, self.recipe, hardware, self.request.hardware)
        decision.check_layout()
        return decision

    def tokenize(self) -> tuple[Corpus, Corpus | None]:
        corpus, eval_corpus = _load_data(self.recipe, self.blueprint)
        self.steps = _plan_for_data(self.planner, self.recipe, corpus, eval_corpus)
        if eval_corpus and eval_corpus.fingerprint == corpus.fingerprint:
            log.warning(
                "data.eval_path gives the training examples. For another split, write [{path: ..., split: test}]."
            )
        if (made := self.recipe.provenance) and made.data not in (None, corpus.fingerprint):
            log.warning("these examples are not the ones that this recipe's run had, so the losses will differ.")
        self._contents = [corpus.fingerprint, eval_corpus.fingerprint if eval_corpus else None]
        return corpus, eval_corpus

    def read_data(self, tokenize: bool) -> Corpus | None:
        """Without `tokenize`, the examples are only checked."""
        if tokenize:
            return self.tokenize()[0]
        readers, vocabulary = _readers(self.recipe), self.blueprint.traits.vocabulary
        self._contents = [Survey.of(reader, vocabulary).fingerprint if reader else None for reader in readers]
        return None

    def settings(self) -> dict[str, Any]:
        """Everything that decides the result, once the data has been read."""
        contents = zip(("data content", "evaluation content"), self._contents, strict=True)
        return decisive_settings(self.recipe, self.revision) | {key: content for key, content in contents if content}

    def fetch_model(self) -> tuple[list[Path], Any]:
        """Every file that a job reads of it. Returns the weights, checked against the model, and that model, empty."""
        source, model = self.blueprint.source, self.blueprint.build(torch.float32)
        weight_files = source.weight_files()
        InitialValues(self.blueprint, model, weight_files, self.recipe.train.seed, torch.device("cpu"))
        source.repository.find("generation_config.json")
        if source.has_tokenizer():
            self.blueprint.tokenizer(self.recipe.data.chat_template)
        return weight_files, model


def prepare_job(request: Request, hardware: Hardware, lock: RunLock) -> Job | RunFolder:
    """The job, with its run folder locked and begun; or just the folder, if that run is already finished."""
    check_installed(request.recipe.output.trackers)
    recipe, preparation = request.recipe, Preparation(request)
    decision = preparation.decision(hardware)
    corpus, eval_corpus = preparation.tokenize()
    settings, steps = preparation.settings(), preparation.steps or 0
    folder = RunFolder.of(recipe, settings, request.attempt.array_task)
    restart, resumed = wants_restart(request, folder), None
    if not restart and folder.is_finished(settings, steps):
        log.info("This run is already finished. To train it again, add --restart.")
        return folder
    if folder.record():
        lock.acquire(folder.path)
        resumed = None if restart else find_checkpoint(folder, settings, steps, corpus.digest)

    plan = decision.plan(steps, request.force, resumed.manifest.choice if resumed else None)
    log.info("%s", describe_plan(plan))
    if steps < _FEW_STEPS:
        log.warning(
            "%s will teach the model little. Raise train.epochs, or lower train.batch_size.", counted(steps, "step")
        )
    if lock.folder:
        folder.checkpoints.clear_up()
    steps_done = resumed.manifest.step if resumed else 0
    check_room(plan, recipe, folder, steps_done, restart)
    weight_files, model = preparation.fetch_model()
    if resumed:
        check_shapes(resumed, model)
        log.info("%s", "\n".join(resumption_notes(resumed, recipe, plan, preparation.blueprint, model)))
    if not lock.folder:  # Only now, so that a refused job leaves no folder.
        lock.acquire(folder.path)
        if folder.record():
            raise Refusal("duplicate-job", f"another run began in {folder.path} meanwhile. Run the command again.")

    with explaining_no_room(folder.path, "Make room there, or choose another output.dir."):
        check_still_held(folder.path, lock.token)
        if restart:
            folder.checkpoints.empty()
        identity = folder.claim(settings, steps, request.attempt.job, is_resumed=bool(resumed))
        folder.rewind(steps_done, portable_yaml(recipe, preparation.revision, corpus.fingerprint), plan.as_json())
    data = (corpus, eval_corpus)
    return Job(
        recipe, preparation.blueprint, plan, *data, weight_files, folder, steps, settings, lock.token, resumed, identity
    )


def explain_out_of_memory(job: Job, hardware: Hardware, flags: HardwareFlags) -> str:
    return _decision_again(job, hardware, flags, job.plan.attention).after_running_out(job.plan)


def plan_for_kernel(job: Job, hardware: Hardware, request: Request, kernel: str) -> Plan:
    """Plan a job again for another attention kernel, on the same layout if that still fits, and record that plan."""
    plan = _decision_again(job, hardware, request.hardware, kernel).plan(job.steps, request.force, job.plan.choice)
    job.folder.write_json("plan.json", plan.as_json())
    if plan.choice == job.plan.choice:
        log.info("With the %s kernel, a step should take about %s.", kernel, format_seconds(plan.step_seconds))
    else:
        log.info("The %s kernel needs more memory, so the plan has changed.\n%s", kernel, describe_plan(plan))
    return plan


def _decision_again(job: Job, hardware: Hardware, flags: HardwareFlags, kernel: str) -> Decision:
    planner = Planner(job.blueprint)
    planner.kernel = kernel
    _plan_for_data(planner, job.recipe, job.corpus, job.eval_corpus)
    return Decision(planner, job.recipe, hardware, flags)


def on_this_node(job: Job, node: str) -> Job:
    """The job with its data and weights in this node's caches, which need not be the first node's."""
    if not is_held_by(job.folder.path, job.lock_token, _VISIBLE_SECONDS):
        raise BadInput(
            f"{node} does not see the run folder {job.folder.path} that the first node made. "
            "Put output.dir, or SHARDFIT_RUNS, on a file system that all nodes share."
        )
    try:
        corpus, eval_corpus = _load_data(job.recipe, job.blueprint)
        weight_files = job.blueprint.source.weight_files()
    except BadInput as error:
        raise BadInput(f"on {node}, {error}") from None
    for key, own, first in (("data.path", corpus, job.corpus), ("data.eval_path", eval_corpus, job.eval_corpus)):
        if own and first and own.digest != first.digest:
            raise BadInput(f"{key} gives other tokens on {node} than on the first node. Give them all the same data.")
    for key, value in decisive_settings(job.recipe, job.blueprint.source.repository.revision).items():
        if value != job.settings.get(key):
            raise BadInput(f"the files of {key} on {node} differ from the first node's. Give them all the same.")
    return replace(job, corpus=corpus, eval_corpus=eval_corpus, weight_files=weight_files)


def _plan_for_data(planner: Planner, recipe: Recipe, corpus: Corpus, eval_corpus: Corpus | None) -> int:
    """Tell the planner of the rows. Returns the number of steps."""
    rows, held_out = make_rows(corpus, eval_corpus, recipe.data, recipe.train.seed)
    planner.workload = Workload.of_rows(rows, held_out, recipe.train.batch_size)
    return rows.total_steps(recipe.train)


def _readers(recipe: Recipe) -> tuple[Reader, Reader | None]:
    data = recipe.data
    return Reader(data.sources(data.path), data.limit), Reader(data.sources(data.eval_path)) if data.eval_path else None


def _load_data(recipe: Recipe, blueprint: Blueprint) -> tuple[Corpus, Corpus | None]:
    data = recipe.data
    tokenizer = cache(partial(blueprint.tokenizer, data.chat_template))
    load = partial(load_corpus, encoder=Encoder(data, tokenizer), vocabulary=blueprint.traits.vocabulary)
    reader, eval_reader = _readers(recipe)
    corpus = load(reader)
    if corpus.has_conversations and not tokenizer().chat_template:
        log.info("This model has no chat template, so turns are written under `User:` and `Assistant:` headings.")
    return corpus, load(eval_reader) if eval_reader else None
