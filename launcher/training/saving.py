"""Writing checkpoints and the final model during a training job. Every rank takes part."""

import logging
import shutil
from collections.abc import Callable

import torch
import torch.distributed as dist

from launcher.engines.optim.schedule import learning_rate
from launcher.errors import RunFailed
from launcher.hardware.devices import DTYPES
from launcher.model.result_record import read_result_record
from launcher.model.towers import is_within
from launcher.parallel.collectives import barrier, from_first_rank
from launcher.results.exporting.adapter_notes import adapter_notes
from launcher.results.exporting.description import write_record
from launcher.results.exporting.model_card import write_model_card
from launcher.results.exporting.model_folder import ModelFolderWriter, NotFinite, Read
from launcher.results.exporting.trained_weights import TrainedWeights
from launcher.runs.checkpoints.manifest import Damaged, Manifest
from launcher.runs.checkpoints.state import pieces_of
from launcher.runs.checkpoints.storage import save_pieces
from launcher.runs.checkpoints.store import Checkpoint
from launcher.runs.lock import check_still_held
from launcher.training import verdict
from launcher.training.batch_source import BatchSource
from launcher.training.history import History
from launcher.training.job import Job
from launcher.training.trainer import Trainer

log = logging.getLogger(__name__)


class Saver:
    def __init__(self, job: Job, batches: BatchSource, history: History) -> None:
        self._job = job
        self._batches = batches
        self._history = history
        self._export = ModelFolderWriter(job.spec, DTYPES[job.plan.precision])

    def save_checkpoint(self, step: int, trainer: Trainer) -> None:
        """Save a checkpoint of `step`.

        Each rank writes its shards into a temporary folder. Rank 0 then adds the manifest and renames the folder.
        """
        job = self._job
        store = job.folder.checkpoints
        activity = trainer.engine.setup.activity
        loss_scale = trainer.loss_scale
        activity.beat(f"saving step {step}")
        if dist.get_rank() == 0:
            check_still_held(job.folder.path, job.lock_token)
        shapes = self._export.trainable_shapes
        draft = store.draft(step, job.lock_token)
        pieces = (piece for shard in trainer.optimizer_shards() for piece in pieces_of(shard, job.recipe.optimizer))
        try:
            files = save_pieces(pieces, draft, activity.beat)
        # `save_pieces` raises on every rank if any rank fails to write. Rank 0 deletes the partial checkpoint to free
        # the disk space. The other ranks wait for rank 0, because once one rank exits with an error, the launcher may
        # kill the rest.
        except OSError:
            if dist.get_rank() == 0:
                store.clear_up()
            barrier()
            raise
        if dist.get_rank() == 0:
            manifest = Manifest(
                step=step,
                steps=job.steps,
                learning_rate=learning_rate(job.recipe, step, job.steps),
                loss_scale=loss_scale.value,
                steps_at_loss_scale=loss_scale.good_steps,
                data=self._batches.place(),
                precision=job.plan.precision,
                choice=job.plan.choice,
                settings=job.settings,
                first_loss=self._history.first_loss,
                evaluations=self._history.losses,
                scores=self._history.scores,
                scoring=self._history.scoring,
                best=self._history.best,
                shapes=shapes,
                files=files,
            )
            store.adopt(draft, manifest, job.recipe.output.keep)
        barrier()  # Wait for rank 0, so that no rank reports the checkpoint as saved before it is complete.

    def save_model(self, trainer: Trainer, step: int, is_loaded: bool) -> None:
        """Write the weights of `step` to the run's model/ folder. Every rank must call this.

        If `is_loaded`, those weights are on the devices, and the other ranks help rank 0 gather them one tensor at a
        time. Otherwise rank 0 reads the weights from that step's checkpoint.
        """
        engine = trainer.engine
        buffers = dict(engine.model.named_buffers())
        tower_optimizer = trainer.images.optimizer
        beat = engine.setup.activity.beat
        stored = self._stored_weights(step, beat) if dist.get_rank() == 0 and not is_loaded else None

        def read(name: str) -> torch.Tensor:
            beat("saving the model")
            if stored:
                return stored.trained(name)
            if tower_optimizer and name in tower_optimizer.parameters:
                return tower_optimizer.parameters[name].detach()
            # Any other tensor of a vision or audio tower is frozen. The engine does not hold it, so read it from the
            # initial weights.
            if is_within(name, self._job.spec.traits.towers):
                return self._export.frozen(name, engine.setup.initial)
            return buffers[name] if name in buffers else engine.gather_parameter(name)

        problem = None
        if dist.get_rank() == 0:
            try:
                self._write_model(read, step)
            except NotFinite as error:
                problem = str(error)
        elif is_loaded:
            self._export.assist(read)
        if problem := from_first_rank(problem):
            raise RunFailed(f"after step {step}, {problem}\n  {verdict.ADVICE}")

    def _write_model(self, read: Read, step: int) -> None:
        job = self._job
        folder = job.folder
        check_still_held(folder.path, job.lock_token)
        if not (record := read_result_record(folder.start.result)):
            raise RunFailed(f"{folder.start.path} was deleted during the run. The same command writes it again.")
        record = record.model_copy(update={"step": step, "steps": job.steps, "precision": job.plan.precision})
        with folder.new_model() as draft:
            shutil.copytree(folder.start.result, draft, dirs_exist_ok=True)
            self._export.write(read, draft, record)
            write_model_card(draft, job.spec, record, folder.path / "recipe.yaml")
            write_record(draft, record)
        for note in adapter_notes(job.spec, record, str(folder.model)):
            log.warning("%s", note)

    def _stored_weights(self, step: int, beat: Callable[[], None]) -> TrainedWeights:
        path = self._job.folder.checkpoints.of_step(step)
        try:
            return TrainedWeights(self._job.spec, Checkpoint.verified(path, beat), DTYPES[self._job.plan.precision])
        except Damaged as damage:
            raise RunFailed(
                f"the best step, {path}, cannot be used, because {damage}. Delete it, and the same command takes the "
                "best that is left."
            ) from None
