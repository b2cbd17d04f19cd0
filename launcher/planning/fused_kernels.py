"""Which fused kernels a job gets on its hardware. Each comes with those to fall back on if it fails its check."""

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
    """Who makes some kernels. `name` is also its key in the recipe's `train` section."""

    name: str
    module: str
    package: str
    operations: tuple[str, ...]


_SOURCES = (
    _Source(kernels.LIGER, "liger_kernel", "liger-kernel", (kernels.GATE,)),
    _Source(
        kernels.TRITON,
        "triton",
        "triton",
        tuple(one for one in kernels.FUSED_OPERATIONS if one != kernels.GATE),
    ),
)
_LEFT_TO_THE_COMPILER = (kernels.OFFSET_NORM, kernels.GATE, kernels.ROTARY)


def choose_fused(recipe: Recipe, spec: ModelSpec, hardware: Hardware, precision: Precision) -> Chosen:
    """List the kernels for each operation that the job has, fastest first. `true` in the recipe leaves no fallback."""
    choices, notes = [], []
    if not hardware.on_gpus and True not in (recipe.train.liger, recipe.train.triton):
        return [], []
    layers = _operations_of(recipe, spec, precision)
    for source in _SOURCES:
        asked, operations = getattr(recipe.train, source.name), [one for one in source.operations if one in layers]
        is_installed = not hardware.is_real or find_spec(source.module) is not None
        if asked is True:
            _check_asked(source, hardware, is_installed)
            if not operations:
                notes.append(f"train.{source.name}=true finds no {' or '.join(source.operations)} in this model.")
        is_wanted = asked == "auto" and _runs_triton(hardware) and hardware.on_gpus and bool(operations)
        if is_wanted and not is_installed:
            notes.append(
                f"Warning: {source.package} is not installed, so steps are slower: pip install {source.package}"
            )
        for operation in operations:
            names = [source.name] if asked is True else [source.name, PLAIN] if is_wanted and is_installed else [PLAIN]
            if operation == kernels.GROUPED_MATMUL and asked is not True:
                names = _with_grouped_mm(
                    names, hardware, precision, bool(spec.quantization and spec.quantization.experts)
                )
            elif names == [PLAIN]:
                continue
            choices.append(KernelChoice(operation, layers[operation], names[0], tuple(names)))
    return choices, notes


def every_fused_kernel(hardware: Hardware, precision: Precision) -> list[KernelChoice]:
    """List the kernels that a job with default settings could get on this machine, whatever its model."""
    choices = []
    for source in _SOURCES if hardware.on_gpus and _runs_triton(hardware) else ():
        for operation in source.operations:
            names = [source.name, PLAIN]
            if operation == kernels.GROUPED_MATMUL:
                names = _with_grouped_mm(names, hardware, precision, is_quantized=False)
            if operation != kernels.KAHAN_UPDATE:
                choices.append(KernelChoice(operation, (), names[0], tuple(names)))
    return choices


def _runs_triton(hardware: Hardware) -> bool:
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"  # Triton's own way to run its kernels on the CPU.
    return hardware.is_ampere_or_later or is_interpreted


def _check_asked(source: _Source, hardware: Hardware, is_installed: bool) -> None:
    asked = f"train.{source.name}=true"
    if not _runs_triton(hardware):
        raise Refusal("unsupported", f"{asked} needs an Ampere card or later.")
    if not is_installed:
        raise BadInput(f"{asked} needs {source.package}: pip install {source.package}")


def _with_grouped_mm(names: list[str], hardware: Hardware, precision: Precision, is_quantized: bool) -> list[str]:
    """Add PyTorch's operator, where that is one kernel and no loop."""
    if not hardware.on_gpus:
        return [kernels.GROUPED_MM]
    generations = {device.capability and device.capability[0] for device in hardware.devices}
    if not generations <= {9, 10} or not precision.startswith("bf16"):
        return names
    # Quantized experts go a few at a time, for which that operator has to wait for their bounds.
    place = len(names) - 1 if is_quantized else 0
    return [*names[:place], kernels.GROUPED_MM, *names[place:]]


def _operations_of(recipe: Recipe, spec: ModelSpec, precision: Precision) -> dict[str, tuple[int, ...]]:
    """Map each operation that the job has to its layers. The loss and the optimizer have none."""
    operations = _in_model(spec) | {kernels.CROSS_ENTROPY: ()}
    if recipe.train.compile:  # The compiler fuses these itself.
        operations = {name: layers for name, layers in operations.items() if name not in _LEFT_TO_THE_COMPILER}
    if held := spec.quantization:
        # bitsandbytes has a kernel for a linear module's 4 bits, and none for experts that are stored together.
        weights = held.experts if held.is_qlora else (*held.linears, *held.experts)
        if weights:
            operations[kernels.DEQUANTIZATION] = _layers_of(weights, spec)
    if precision == "bf16-pure" and recipe.optimizer.name != "sgd":
        operations[kernels.KAHAN_UPDATE] = ()
    return operations


@lru_cache(maxsize=1)
def _in_model(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    model = spec.meta_model()
    names = {module: name for name, module in model.named_modules()}
    modules: dict[str, list[str]] = {}
    for module, fusion in find_fusions(model):
        if fusion.operation:
            modules.setdefault(fusion.operation, []).append(names[module])
    for experts in find_experts(model):
        modules.setdefault(kernels.GROUPED_MATMUL, []).append(names[experts.module])
    return {operation: _layers_of(found, spec) for operation, found in modules.items()}


def _layers_of(names: Iterable[str], spec: ModelSpec) -> tuple[int, ...]:
    return tuple(sorted(set(map(spec.traits.layer_of, names))))
