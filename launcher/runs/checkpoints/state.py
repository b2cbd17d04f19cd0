"""Between a rank's optimizer shards and a checkpoint's tensors.

For each trainable parameter there is `weights/<name>`, `moment1/<name>` and `moment2/<name>` where the optimizer has
them, and `updates/<name>`. 8-bit state adds `scales1/` and `scales2/` for each shard; only the same shard can use them.
Weights trained in bf16 add `compensation/<name>`. Every tensor is stored in fp32.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from launcher.engines.optim.kinds import OPTIMIZERS
from launcher.engines.optim.shard import OptimizerShard
from launcher.errors import BadInput
from launcher.model.adapters.names import stock_name
from launcher.model.spec import ModelSpec
from launcher.model.towers import is_within, published_names, text_only_name
from launcher.model.weights.files import ALL
from launcher.model.weights.initial import InitialValues
from launcher.recipe.schema import OptimizerSection
from launcher.runs.checkpoints.storage import Piece, SavedTensors
from launcher.runs.checkpoints.store import Checkpoint

_PIECE_ELEMENTS = 2**24


def _plain(name: str) -> str:
    """Strip a parameter's name of the parts that PEFT's wrappers add."""
    return stock_name(name).replace(".default.", ".")


def trainable_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """Map each trainable parameter to its shape, in a model that no engine has sharded yet."""
    return {_plain(name): tuple(p.shape) for name, p in model.named_parameters() if p.requires_grad}


def check_shapes(checkpoint: Checkpoint, spec: ModelSpec, model: Any) -> None:
    """Check that a checkpoint fits the model. It may have text-only names, and towers, which text left untrained."""
    wanted = trainable_shapes(model)
    published = published_names(wanted)
    saved = {published.get(name, name): shape for name, shape in checkpoint.manifest.shapes.items()}
    for name in sorted(saved.keys() | wanted.keys()):
        if saved.get(name) != wanted.get(name) and not is_within(name, spec.towers):
            raise BadInput(
                f"{checkpoint.path} does not fit this model: for {name} it has {saved.get(name, 'nothing')}, and the "
                f"model trains {wanted.get(name, 'nothing')}. Use the model and the transformers that it was made with."
            )


def _scales_key(shard: OptimizerShard, number: int) -> str:
    first = shard.segments[0]
    return f"scales{number}/{_plain(first.name)}/{first.start}/{first.offset}/{shard.tensor.numel()}"


def pieces_of(shard: OptimizerShard, optimizer: OptimizerSection) -> Iterator[Piece]:
    readers: dict[str, Callable[[int, int], Tensor]] = {
        "weights": lambda start, stop: shard.weights(start, stop).float()
    }
    if (compensation := shard.compensation) is not None:
        readers["compensation"] = lambda start, stop: compensation[start:stop].float()
    for number in OPTIMIZERS[optimizer.name].moments:
        readers[f"moment{number}"] = partial(shard.moment, number)
        if (scales := shard.scales(number)) is not None:
            yield Piece(_scales_key(shard, number), range(len(scales)), scales.detach)
    for segment in shard.segments:
        name = _plain(segment.name)
        if OPTIMIZERS[optimizer.name].moments:
            yield Piece(f"updates/{name}", range(1), partial(torch.full, (1,), float(shard.updates)))
        for done in range(0, segment.length, _PIECE_ELEMENTS):
            length, start, at = min(_PIECE_ELEMENTS, segment.length - done), segment.start + done, segment.offset + done
            for kind, read in readers.items():
                elements = range(start, start + length)
                yield Piece(f"{kind}/{name}", elements, partial(read, at, at + length))


def restore(
    shard: OptimizerShard, saved: SavedTensors, optimizer: OptimizerSection, on_progress: Callable[[], None]
) -> None:
    """Restore a shard's state. The model has its own weights from `TrainedValues`."""
    for band in shard.bands() if shard.is_finer else []:
        shard.weights(band.start, band.stop).copy_(_read_band(shard, saved, "weights", band))
        on_progress()
    if (compensation := shard.compensation) is not None:
        for band in shard.bands():
            compensation[band.start : band.stop] = _read_band(shard, saved, "compensation", band)
            on_progress()
    if not OPTIMIZERS[optimizer.name].moments:
        return
    updates = max(int(saved.read(f"updates/{_plain(segment.name)}", range(1))) for segment in shard.segments)
    if not updates:
        return
    shard.start_state(optimizer, updates)
    for number in OPTIMIZERS[optimizer.name].moments:
        key, own = _scales_key(shard, number), shard.scales(number)
        scales = saved.read(key, range(len(own))) if own is not None and key in saved else None
        for band in shard.bands():
            shard.set_moment(number, band.start, _read_band(shard, saved, f"moment{number}", band), scales)
            on_progress()


def _read_band(shard: OptimizerShard, saved: SavedTensors, kind: str, band: range) -> Tensor:
    values = torch.zeros(len(band))  # What lies between segments is padding.
    for segment in shard.segments:
        first, stop = max(band.start, segment.offset), min(band.stop, segment.offset + segment.length)
        if first < stop:
            elements = range(segment.start + first - segment.offset, segment.start + stop - segment.offset)
            values[first - band.start : stop - band.start] = saved.read(f"{kind}/{_plain(segment.name)}", elements)
    return values


class TrainedValues(InitialValues):
    """The trainable weights of a checkpoint, and the published ones for the rest."""

    def __init__(
        self, spec: ModelSpec, model: Any, files: list[Path], checkpoint: Checkpoint, device: torch.device
    ) -> None:
        super().__init__(spec, model, files, 0, device)
        check_shapes(checkpoint, spec, model)
        self._trained = trainable_shapes(model)
        has_text_only_names = not self._trained.keys() <= checkpoint.manifest.shapes.keys()
        self.saved = checkpoint.tensors(text_only_name) if has_text_only_names else checkpoint.tensors()

    def parameter(self, name: str, rows: slice = ALL) -> Tensor:
        shape = self._trained.get(_plain(name))
        if shape is None:
            return super().parameter(name, rows)
        chosen, width = range(shape[0] if shape else 1)[rows], math.prod(shape[1:])
        flat = self.saved.read(f"weights/{_plain(name)}", range(chosen.start * width, chosen.stop * width))
        return flat.view(len(chosen), *shape[1:]) if shape else flat[0]


def values_of(
    spec: ModelSpec, model: Any, files: list[Path], checkpoint: Checkpoint | None, seed: int, device: torch.device
) -> InitialValues:
    """Read a model's tensors as they are in a checkpoint, or without one as a run begins with them."""
    if checkpoint:
        return TrainedValues(spec, model, files, checkpoint, device)
    return InitialValues(spec, model, files, seed, device)
