"""Converting a rank's optimizer shards to a checkpoint's tensors, and back.

Each trainable parameter has these keys, all stored flattened and in fp32:

    weights/<name>                  the parameter's values
    moment1/<name>, moment2/<name>  the optimizer's moments, if it has them
    updates/<name>                  the number of optimizer steps taken, if it has moments
    compensation/<name>             the Kahan compensation, for weights that are trained in bf16

8-bit optimizers also store their block scales under `scales1/` and `scales2/`. The blocks depend on the sharding. So
on resuming, a shard loads the saved scales only if it has the same position and length as the shard that saved them.
Any other shard computes new scales from the fp32 moments.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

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

# The most elements that are copied at a time while a checkpoint is saved. In fp32 they take 64 MiB.
_PIECE_ELEMENTS = 2**24


def _plain(name: str) -> str:
    """Return the name under which checkpoints store a parameter: `name` without the parts that PEFT's wrappers add."""
    return stock_name(name).replace(".default.", ".")


def trainable_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Map the name of each trainable parameter to its shape. `model` must not have been sharded yet."""
    return {_plain(name): tuple(p.shape) for name, p in model.named_parameters() if p.requires_grad}


def check_shapes(checkpoint: Checkpoint, spec: ModelSpec, model: nn.Module) -> None:
    """Raise `BadInput` unless a checkpoint has exactly the model's trainable parameters, in the same shapes.

    An image-text model's checkpoint may use the parameter names of the text-only model, which lack `language_model.`.
    Those names are converted to the full names before the comparison. The checkpoint may also hold parameters of a
    frozen vision or audio tower, which are ignored.
    """
    wanted = trainable_shapes(model)
    published = published_names(wanted)
    saved = {published.get(name, name): shape for name, shape in checkpoint.manifest.shapes.items()}
    for name in sorted(saved.keys() | wanted.keys()):
        is_in_a_frozen_tower = name not in wanted and is_within(name, spec.traits.towers)
        if saved.get(name) != wanted.get(name) and not is_in_a_frozen_tower:
            raise BadInput(
                f"{checkpoint.path} does not fit this model: for {name} it has {saved.get(name, 'nothing')}, and the "
                f"model trains {wanted.get(name, 'nothing')}. Use the model and the transformers that it was made with."
            )


def _scales_key(shard: OptimizerShard, number: int) -> str:
    """Return the checkpoint key for the quantization scales of an 8-bit optimizer's first or second moment.

    `number`, 1 or 2, selects the moment. The scales are valid only for the shard that they were computed for, so the
    key includes the shard's position and length. A run that resumes with different sharding then looks up different
    keys, and cannot load the wrong scales.
    """
    first = shard.segments[0]
    return f"scales{number}/{_plain(first.name)}/{first.start}/{first.offset}/{shard.tensor.numel()}"


def pieces_of(shard: OptimizerShard, optimizer: OptimizerSection) -> Iterator[Piece]:
    """Yield a shard's weights and optimizer state as `Piece`s, which are the ranges that a checkpoint file stores.

    No tensor is copied until its piece's `fetch` is called.
    """
    # Maps each kind of saved tensor, such as "weights", to a function that returns the shard's elements [start, stop).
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
            length = min(_PIECE_ELEMENTS, segment.length - done)
            start_in_parameter = segment.start + done
            start_in_shard = segment.offset + done
            elements = range(start_in_parameter, start_in_parameter + length)
            for kind, read in readers.items():
                yield Piece(f"{kind}/{name}", elements, partial(read, start_in_shard, start_in_shard + length))


def restore(
    shard: OptimizerShard, saved: SavedTensors, optimizer: OptimizerSection, on_progress: Callable[[], None]
) -> None:
    """Load a shard's optimizer state from a checkpoint, in chunks so that little extra memory is needed.

    This does not load the model's own parameters, which the caller has already loaded. But if the optimizer keeps a
    higher-precision master copy of the weights, that copy is loaded here.
    """
    if shard.is_finer:
        for band in shard.bands():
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
        key = _scales_key(shard, number)
        shard_scales = shard.scales(number)
        scales = saved.read(key, range(len(shard_scales))) if shard_scales is not None and key in saved else None
        for band in shard.bands():
            shard.set_moment(number, band.start, _read_band(shard, saved, f"moment{number}", band), scales)
            on_progress()


def _read_band(shard: OptimizerShard, saved: SavedTensors, kind: str, band: range) -> Tensor:
    """Read from a checkpoint the elements of an optimizer shard whose indices are in the range `band`.

    The shard is a flat tensor that concatenates slices of parameters, so the range may span several parameters. `kind`
    says which saved tensors to read, such as "weights" or "moment1".
    """
    values = torch.zeros(len(band))  # An element of the shard that belongs to no parameter is padding, and stays zero.
    for segment in shard.segments:
        first = max(band.start, segment.offset)
        stop = min(band.stop, segment.offset + segment.length)
        if first < stop:
            elements = range(segment.start + first - segment.offset, segment.start + stop - segment.offset)
            values[first - band.start : stop - band.start] = saved.read(f"{kind}/{_plain(segment.name)}", elements)
    return values


class TrainedValues(InitialValues):
    """Reads a model's trainable parameters from a checkpoint, and its frozen parameters from the pretrained files."""

    def __init__(
        self, spec: ModelSpec, model: nn.Module, files: list[Path], checkpoint: Checkpoint, device: torch.device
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
        wanted_rows = range(shape[0] if shape else 1)[rows]
        row_size = math.prod(shape[1:])
        elements = range(wanted_rows.start * row_size, wanted_rows.stop * row_size)
        flat = self.saved.read(f"weights/{_plain(name)}", elements)
        return flat.view(len(wanted_rows), *shape[1:]) if shape else flat[0]


def values_of(
    spec: ModelSpec, model: nn.Module, files: list[Path], checkpoint: Checkpoint | None, seed: int, device: torch.device
) -> InitialValues:
    """Return a reader for the weights to load into `model`.

    With a checkpoint, the reader returns the trained weights. Without one, it returns the initial weights of a new run.
    """
    if checkpoint:
        return TrainedValues(spec, model, files, checkpoint, device)
    return InitialValues(spec, model, files, seed, device)
