"""Writing a running job's checkpoints and its result. Every rank takes part."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from launcher.disk import replacing_folder
from launcher.engines.base import Engine
from launcher.errors import RunFailed
from launcher.exporting.checkpoint_weights import CheckpointWeights
from launcher.exporting.model_card import write_model_card
from launcher.exporting.model_folder import ModelFolderWriter
from launcher.exporting.serving import Serving
from launcher.hardware.devices import DTYPES
from launcher.optim.schedule import LossScale, learning_rate
from launcher.parallel.collectives import barrier
from launcher.runs.checkpoints.manifest import Damaged, DataPlace, Manifest
from launcher.runs.checkpoints.state import pieces_of
from launcher.runs.checkpoints.storage import save_pieces
from launcher.runs.checkpoints.store import Checkpoint
from launcher.runs.lock import check_still_held
from launcher.training.evaluations import Evaluations
from launcher.training.job import Job


class Saver:
    def __init__(self, job: Job, steps_per_epoch: int, evaluations: Evaluations) -> None:
        self._job, self._steps_per_epoch, self._evaluations = job, steps_per_epoch, evaluations
        self._export = ModelFolderWriter(job.spec, DTYPES[job.plan.precision])

    def save_checkpoint(self, step: int, engine: Engine, loss_scale: LossScale) -> None:
        job, store, activity = self._job, self._job.folder.checkpoints, engine.setup.activity
        activity.beat(f"saving step {step}")
        if dist.get_rank() == 0:
            check_still_held(job.folder.path, job.lock_token)
        shapes, draft = self._export.trainable_shapes, store.draft(step, job.lock_token)
        pieces = (
            piece for shard in engine.optimizer_shards() for piece in pieces_of(shard, shapes, job.recipe.optimizer)
        )
        try:
            files = save_pieces(pieces, draft, activity.beat)
        except OSError:  # Every rank has the same error, and none may end the job before the room is given back.
            if dist.get_rank() == 0:
                store.clear_up()
            barrier()
            raise
        if dist.get_rank() == 0:
            (epoch, batch), corpus = divmod(step, self._steps_per_epoch), job.corpus
            place = DataPlace(
                epoch=epoch, batch=batch, tokens=corpus.digest, has_conversations=corpus.has_conversations
            )
            manifest = Manifest(
                step=step,
                steps=job.steps,
                learning_rate=learning_rate(job.recipe, step, job.steps),
                loss_scale=loss_scale.value,
                steps_at_loss_scale=loss_scale.good_steps,
                data=place,
                precision=job.plan.precision,
                choice=job.plan.choice,
                settings=job.settings,
                defaults=job.spec.defaults,
                evaluations=self._evaluations.losses,
                best=self._evaluations.best,
                shapes=shapes,
                files=files,
            )
            store.adopt(draft, manifest, job.recipe.output.keep)
        barrier()  # No rank reports the step as saved before it is.

    def save_model(self, engine: Engine, step: int, is_loaded: bool) -> None:
        """Write a step's model: from the devices if that one `is_loaded`, and otherwise from its checkpoint."""
        job, buffers = self._job, dict(engine.model.named_buffers())
        stored = (
            self._stored_weights(step, engine.setup.activity.beat) if dist.get_rank() == 0 and not is_loaded else None
        )

        def read(name: str) -> torch.Tensor:
            engine.setup.activity.beat("saving the model")
            if stored:
                return stored.trained(name)
            return buffers[name] if name in buffers else engine.gather_parameter(name)

        if dist.get_rank() > 0:
            if is_loaded:
                self._export.assist(read)
            return
        serving = Serving.of(job.spec, job.recipe.data, job.corpus.has_conversations)
        with replacing_folder(job.folder.model) as draft:
            self._export.write(read, draft, serving)
            write_model_card(draft, job.spec, serving, False, job.folder.path / "recipe.yaml", step, job.steps)

    def _stored_weights(self, step: int, beat: Callable[[], None]) -> CheckpointWeights:
        path = self._job.folder.checkpoints.of_step(step)
        try:
            return CheckpointWeights(self._job.spec, Checkpoint.verified(path, beat))
        except Damaged as damage:
            raise RunFailed(
                f"the best step, {path}, cannot be used, because {damage}. Delete it, and the same command takes the "
                "best that is left."
            ) from None
