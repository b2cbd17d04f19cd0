"""Choosing a job's fused kernels.

Each operation, such as the cross-entropy loss, gets a list of candidate kernels in order of preference. At start-up,
the ranks test the first kernel, and fall back to the next whenever one fails.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec

from launcher import kernels
from launcher.errors import BadInput, Refusal
from launcher.hardware.devices import Hardware
from launcher.model.experts.sites import find_experts
from launcher.model.fusing import find_fusions
from launcher.model.spec import ModelSpec
from launcher.parallel.plans import PLAIN, KernelChoice, Precision
from launcher.planning.kernels import Chosen
from launcher.recipe.schema import Recipe


@dataclass(frozen=True)
class _Source:
    """A library that provides fused kernels. `name` is also its key in the recipe's `train` section."""

    name: str
    module: str
    package: str
    operations: tuple[str, ...]


_SOURCES = (
    _Source(kernels.LIGER, module="liger_kernel", package="liger-kernel", operations=(kernels.GATE,)),
    _Source(
        kernels.TRITON,
        module="triton",
        package="triton",
        operations=tuple(operation for operation in kernels.FUSED_OPERATIONS if operation != kernels.GATE),
    ),
)
# Under `train.compile`, torch.compile fuses these operations itself.
_LEFT_TO_THE_COMPILER = (kernels.OFFSET_NORM, kernels.GATE, kernels.ROTARY)


def choose_fused(
    recipe: Recipe, spec: ModelSpec, hardware: Hardware, precision: Precision, is_forward_only: bool = False
) -> Chosen:
    """Choose the candidate kernels for each of the job's fusable operations, fastest first.

    If the recipe requires a library, as in `train.liger=true`, that library's kernels get no fallback.
    """
    if not hardware.on_gpus and True not in (recipe.train.liger, recipe.train.triton):
        return [], []
    layers = _operations_of(recipe, spec, precision)
    if is_forward_only:
        layers.pop(kernels.KAHAN_UPDATE, None)
    has_quantized_experts = bool(spec.quantization and spec.quantization.experts)
    choices = []
    notes = []
    for source in _SOURCES:
        asked = getattr(recipe.train, source.name)
        operations = [operation for operation in source.operations if operation in layers]
        is_installed = not hardware.is_real or find_spec(source.module) is not None
        candidates = [PLAIN]
        if asked is True:
            _check_asked(source, hardware, is_installed)
            candidates = [source.name]
            if not operations:
                notes.append(f"train.{source.name}=true finds no {' or '.join(source.operations)} in this model.")
        elif asked == "auto" and operations and hardware.on_gpus and _runs_triton(hardware):
            if is_installed:
                candidates = [source.name, PLAIN]
            else:
                install = f"pip install {source.package}"
                notes.append(f"Warning: {source.package} is not installed, so steps are slower: {install}")
        for operation in operations:
            names = candidates
            if operation == kernels.GROUPED_MATMUL and asked is not True:
                names = _with_grouped_mm(candidates, hardware, precision, has_quantized_experts)
            elif names == [PLAIN]:
                continue
            choices.append(KernelChoice(operation, layers[operation], name=names[0], candidates=tuple(names)))
    return choices, notes


def every_fused_kernel(hardware: Hardware, precision: Precision) -> list[KernelChoice]:
    """List the kernels that a job with default settings could get on this machine, whatever its model."""
    if not hardware.on_gpus or not _runs_triton(hardware):
        return []
    choices = []
    for source in _SOURCES:
        for operation in source.operations:
            names = [source.name, PLAIN]
            if operation == kernels.GROUPED_MATMUL:
                names = _with_grouped_mm(names, hardware, precision, is_quantized=False)
            if operation != kernels.KAHAN_UPDATE:
                choices.append(KernelChoice(operation, layers=(), name=names[0], candidates=tuple(names)))
    return choices


def _runs_triton(hardware: Hardware) -> bool:
    # Triton's interpreter runs kernels on the CPU, so it needs no particular GPU.
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return hardware.is_ampere_or_later or is_interpreted


def _check_asked(source: _Source, hardware: Hardware, is_installed: bool) -> None:
    asked = f"train.{source.name}=true"
    if not _runs_triton(hardware):
        raise Refusal("unsupported", f"{asked} needs an Ampere card or later.")
    if not is_installed:
        raise BadInput(f"{asked} needs {source.package}: pip install {source.package}")


def _with_grouped_mm(names: list[str], hardware: Hardware, precision: Precision, is_quantized: bool) -> list[str]:
    """Add PyTorch's `grouped_mm`, where suitable, to the candidate kernels for the experts' matmul, and return them.

    On GPUs, `grouped_mm` is added only where it runs as a single kernel: in bf16, on compute capability 9.x or 10.x. On
    the CPU, `grouped_mm` is the only candidate.
    """
    if not hardware.on_gpus:
        return [kernels.GROUPED_MM]
    generations = {device.capability and device.capability[0] for device in hardware.devices}
    if not generations <= {9, 10} or not precision.startswith("bf16"):
        return names
    # `names` is in order of preference, and `grouped_mm` normally goes first. But quantized experts are multiplied a
    # few at a time, and `grouped_mm` then needs a slow host-device sync. So for quantized experts, `grouped_mm` goes
    # second to last, just before the plain PyTorch fallback.
    place = len(names) - 1 if is_quantized else 0
    return [*names[:place], kernels.GROUPED_MM, *names[place:]]


def _operations_of(recipe: Recipe, spec: ModelSpec, precision: Precision) -> dict[str, tuple[int, ...]]:
    """Map each operation of the job that has a fused kernel to the indices of the layers that use it.

    The loss and the optimizer's update belong to no layer, so they map to an empty tuple.
    """
    operations = _in_model(spec) | {kernels.CROSS_ENTROPY: ()}
    if recipe.objective.needs.teacher:  # Distillation's loss is no cross-entropy.
        del operations[kernels.CROSS_ENTROPY]
    if recipe.train.compile:
        operations = {name: layers for name, layers in operations.items() if name not in _LEFT_TO_THE_COMPILER}
    if quantization := spec.quantization:
        # Under QLoRA, only the experts need shardfit's dequantization kernel. bitsandbytes has its own kernel for 4-bit
        # linear modules, but none for experts that are stacked in one tensor.
        weights = quantization.experts if quantization.is_qlora else (*quantization.linears, *quantization.experts)
        if weights:
            operations[kernels.DEQUANTIZATION] = _layers_of(weights, spec)
    if precision == "bf16-pure" and recipe.optimizer.name != "sgd":
        operations[kernels.KAHAN_UPDATE] = ()
    return operations


@lru_cache(maxsize=2)
def _in_model(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Map each fusable operation in the model's modules to the layers that have it."""
    model = spec.meta_model()
    names = {module: name for name, module in model.named_modules()}
    modules: dict[str, list[str]] = {}
    for module, fusion in find_fusions(model):
        if fusion.operation:
            modules.setdefault(fusion.operation, []).append(names[module])
    for experts in find_experts(model):
        modules.setdefault(kernels.GROUPED_MATMUL, []).append(names[experts.module])
    return {operation: _layers_of(module_names, spec) for operation, module_names in modules.items()}


def _layers_of(names: Iterable[str], spec: ModelSpec) -> tuple[int, ...]:
    return tuple(sorted(set(map(spec.traits.layer_of, names))))
