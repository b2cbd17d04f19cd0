"""Converting between Accelerate's device maps and pipeline stage boundaries.

Stage boundaries are the index of each stage's first layer, followed by the total number of layers. With (0, 16, 32),
stage 0 runs layers 0 to 15 and stage 1 runs layers 16 to 31.
"""

import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from launcher.errors import BadInput, Refusal, did_you_mean
from launcher.model.skeleton import decoder_layers, parameter_aliases
from launcher.model.towers import published_names
from launcher.model.traits import Flow
from launcher.recipe.files import read_mapping


def read_device_map(written: str | dict[str, Any]) -> dict[str, int]:
    """Parse `strategy.device_map`, which is a mapping or a file's path, into module names and GPU numbers."""
    entries = read_mapping(Path(written)) if isinstance(written, str) else written
    devices = {}
    for name, device in entries.items():
        number = re.fullmatch(r"(?:cuda:)?(\d{1,4})", str(device))
        if not number:
            raise _wrong(name, device, "should name a GPU by its number. To use host memory, see strategy.offload")
        devices[str(name)] = int(number[1])
    return devices


def _wrong(name: str, device: Any, problem: str) -> BadInput:
    return BadInput(f'in strategy.device_map, "{name}": {device} {problem}.')


def stage_boundaries_of(device_map: dict[str, int], model: PreTrainedModel, flow: Flow) -> tuple[int, ...]:
    """Check a device map, and return the index of each pipeline stage's first layer, followed by the layer count.

    A device number that the map skips becomes a stage with no layers.
    """
    prefix, layers = decoder_layers(model)
    aliases = parameter_aliases(model)
    known = {name for name, _ in model.named_modules()} | model.state_dict().keys()
    published = published_names(known)
    device_map = {published.get(name, name): device for name, device in device_map.items()}
    for name, device in device_map.items():
        if name not in known:
            hint = did_you_mean(name, [other for other in known if other.count(".") <= prefix.count(".") + 1])
            raise _wrong(name, device, f"is no part of {type(model).__name__}. {hint.removesuffix('.')}")

    def entry(parameter: str) -> str:
        """Return the longest key of the device map that names this parameter or a module that contains it.

        A tied parameter has several names. They are tried in order, and the first name that matches a key is used.
        """
        for alias in aliases[parameter]:
            if covering := [name for name in device_map if not name or f"{alias}.".startswith(f"{name}.")]:
                return max(covering, key=len)
        module = re.match(rf"{re.escape(prefix)}\.\d+|.*(?=\.)|.*", parameter)
        raise BadInput(f'strategy.device_map has no entry for "{module and module[0]}". Add one.')

    def check(name: str, is_right: bool, problem: str) -> None:
        if not is_right:
            raise _wrong(name, device_map[name], problem)

    placed: list[int] = []  # The device of each layer.
    for index in range(len(layers)):
        first, *others = (entry(name) for name in aliases if name.startswith(f"{prefix}.{index}."))
        for other in others:
            check(
                other, device_map[other] == device_map[first], f"splits {prefix}.{index}; a layer stays on one device"
            )
        earlier = placed[-1] if placed else 0
        check(first, device_map[first] >= earlier, f"is out of order: the layer before it is on device {earlier}")
        check(first, bool(placed) or device_map[first] == 0, "is out of order: the first layer belongs on device 0")
        placed.append(device_map[first])
    for name in sorted(flow.before):
        check(entry(name), device_map[entry(name)] == 0, "is out of order: it runs before the layers, on device 0")
    # Parameters that are used after the last layer, such as the final norm's, must be on the last device. Collect their
    # keys in the device map. A tied output head is exempt: the map puts it on device 0 with the embeddings, and the
    # last stage runs a copy of it.
    after = [entry(name) for name in sorted(flow.after - flow.before)]
    last = max([placed[-1], *(device_map[name] for name in after)])
    for name in after:
        check(name, device_map[name] == last, f"is out of order: it runs after the layers, on device {last}")
    starts = [sum(device < stage for device in placed) for stage in range(last + 1)]
    if not flow.can_begin_stage(starts[-1]):
        raise Refusal("unsupported", f"{shared_layers(flow)}. Put them on one device, or use strategy.device_map=auto.")
    return (*starts, len(layers))


def shared_layers(flow: Flow) -> str:
    """Return an error message saying that the layers from index `flow.last_cut` on must be in one pipeline stage."""
    return (
        f"this model's layers from {flow.last_cut} on pass each other more than the hidden states, and form one stage"
    )


def check_stages_used(stage_boundaries: tuple[int, ...], stages: int) -> None:
    """Refuse a device map that names more devices than the pipeline has stages, or leaves a stage without work."""
    named = len(stage_boundaries) - 1
    if named > stages:
        raise Refusal(
            "devices", f"strategy.device_map names device {named - 1}, but a pipeline here has only {stages}."
        )
    idle = [
        stage
        for stage in range(stages)
        if stage >= named or (stage < named - 1 and stage_boundaries[stage] == stage_boundaries[stage + 1])
    ]
    if idle:
        can_repeat = named > 1 and stages % named == 0
        replicas = f", or run copies of this pipeline with strategy.stages={named}" if can_repeat else ""
        raise Refusal(
            "idle-gpu", f"strategy.device_map gives device {idle[0]} no work. Use strategy.device_map=auto{replicas}."
        )


def map_of(stage_boundaries: tuple[int, ...], model: PreTrainedModel, flow: Flow) -> dict[str, int]:
    """Convert stage boundaries to a device map in Accelerate's form."""
    prefix, _ = decoder_layers(model)
    last = len(stage_boundaries) - 2
    outer = [name for name in parameter_aliases(model) if not name.startswith(f"{prefix}.")]
    module = {name: name.rpartition(".")[0] for name in outer}
    ending = flow.after - flow.before
    tied = [alias.rpartition(".")[0] for name in outer for alias in parameter_aliases(model)[name][1:]]
    return {
        **dict.fromkeys([*(module[name] for name in outer if name not in ending), *tied], 0),
        **{
            f"{prefix}.{layer}": stage
            for stage in range(last + 1)
            for layer in range(stage_boundaries[stage], stage_boundaries[stage + 1])
        },
        **{module[name]: last for name in outer if name in ending},
    }
