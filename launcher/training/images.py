"""Giving a rank what it needs to train on images: the vision tower, and the threads that decode images for it."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from launcher.data.images.prefetching import ImageLoader
from launcher.engines.base import EngineInputs, load_whole
from launcher.engines.tower import TowerOptimizer
from launcher.hardware.meters import Activity
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.vision.tower import VisionTower
from launcher.training.job import PlannedModel


@dataclass(frozen=True)
class ImageSupport:
    # The vision tower's parameters by name, if this rank has loaded them.
    weights: dict[str, Tensor] = field(default_factory=dict)
    # None on a pipeline stage whose layers need no image vectors.
    loader: ImageLoader | None = None
    # None if the tower is frozen.
    optimizer: TowerOptimizer | None = None


def add_tower(job: PlannedModel, whole_model: PreTrainedModel, setup: EngineInputs) -> ImageSupport:
    """Load the vision tower of `whole_model`, a second copy of the model on the meta device, and attach it.

    Under pipeline parallelism, a frozen tower is loaded only on the stages that use images. A tower that trains is
    loaded on every rank, because every rank updates a share of it.
    """
    assert job.image_corpus
    spec = job.spec
    plan = job.plan
    tower = VisionTower(whole_model, spec.traits.vision, spec.image_traits, setup.device)
    trains = tower.trains and not plan.is_forward_only
    layers = plan.layers_of(plan.layout.stage(dist.get_rank()))
    uses_images = spec.image_traits.reaches(layers, spec.traits.flow)
    if trains or uses_images:
        load_whole(setup, tower.names, tower.model)
    optimizer = TowerOptimizer(tower, setup) if trains else None
    weights = {name: tower.model.get_parameter(name) for name in tower.names} if trains or uses_images else {}
    if not uses_images:
        return ImageSupport(weights, optimizer=optimizer)
    wrap_forward(tower.model, partial(_timed, setup.activity))
    setup.training_model.tower = tower
    processor = spec.processor()
    # Prepare images as when the data was tokenized, even if this is another model, such as DPO's reference model.
    processor.use_settings(job.image_corpus.summary["image_settings"])
    return ImageSupport(weights, ImageLoader(processor), optimizer)


def _timed(activity: Activity, forward: Forward, /, **inputs: Any) -> Any:
    """Run the vision tower on one image under the timer `activity`, which also reports progress to the watchdog."""
    activity.start()
    try:
        return forward(**inputs)
    finally:  # `forward` never returns, because a hook raises an exception to stop it before the decoder runs.
        activity.stop()
