"""Choosing a job's kernels for attention, and for the scans and convolutions of recurrent layers such as Mamba's."""

from functools import cache
from importlib.util import find_spec

from launcher.errors import BadInput, Refusal, first_line
from launcher.hardware.devices import Hardware
from launcher.kernels.attention.backends import KernelNeeds, candidate_kernels
from launcher.kernels.attention.backends.packages import PACKAGES, import_problem, is_installed
from launcher.kernels.recurrent.operations import Operation
from launcher.model.traits import AttentionSite, Traits
from launcher.parallel.plans import ATTENTION, PLAIN, KernelChoice, Precision

# The chosen kernels, and notes about them for the plan.
Chosen = tuple[list[KernelChoice], list[str]]


def choose_attention(asked: str, traits: Traits, hardware: Hardware, precision: Precision) -> Chosen:
    """Choose the candidate attention kernels for each layer, fastest first.

    Layers that have the same candidates are grouped into one `KernelChoice`.
    """
    if not traits.attention and asked != "auto":
        why = f"must use its own attention, because {traits.cannot_pack}" if traits.cannot_pack else "has no attention"
        raise Refusal("unsupported", f"this model {why}.")

    @cache
    def kernels_for(needs: KernelNeeds) -> tuple[list[str], list[str]]:
        if hardware.is_real:
            return usable_kernels(asked, needs)
        # When planning for hardware other than this machine, the installed packages are unknown. Assume that the only
        # attention package is the one that the recipe names, if any.
        return candidate_kernels(asked, needs, [asked]), []

    by_layer: dict[int, list[AttentionSite]] = {}
    for name, site in traits.attention.items():
        by_layer.setdefault(traits.layer_of(name), []).append(site)
    layers_by_kernels: dict[tuple[str, ...], list[int]] = {}
    notes: list[str] = []
    for layer, sites in by_layer.items():
        needs = KernelNeeds(
            capability=hardware.oldest_capability,
            is_16_bit=precision != "fp32",
            head_dim=max(site.head_dim for site in sites),
            softcap=any(site.softcap for site in sites),
            dropout=any(site.dropout for site in sites),
        )
        names, warnings = kernels_for(needs)
        layers_by_kernels.setdefault(tuple(names), []).append(layer)
        notes += [note for note in warnings if note not in notes]
    return [
        KernelChoice(ATTENTION, tuple(layers), names[0], names) for names, layers in layers_by_kernels.items()
    ], notes


def choose_recurrent(asked: str | bool, traits: Traits, hardware: Hardware, precision: Precision) -> Chosen:
    """Choose a kernel for each kind of recurrent scan and convolution in the model.

    Each gets the fused kernel of a third-party package if that can run, and plain PyTorch otherwise.
    """
    choices = []
    notes = []
    missing = {}
    operations = dict.fromkeys(site.operation for site in traits.recurrent_sites)
    for operation in operations:
        package = operation.package
        names: tuple[str, ...] = (PLAIN,)
        obstacle = _recurrent_obstacle(operation, traits, hardware, precision)
        if asked is True and obstacle:
            raise Refusal("unsupported", f"train.scan_kernels=true cannot be used: {package.title} {obstacle}.")
        if asked is not False and not obstacle:
            module = operation.kernel_path[0].partition(".")[0]
            is_available = find_spec(module) is not None if hardware.is_real else package.extra is None
            problem = _recurrent_import_problem(operation) if is_available and hardware.is_real else None
            if asked is True and hardware.is_real and (problem or not is_available):
                cause = problem or f"train.scan_kernels=true needs {package.title}"
                raise BadInput(f"{cause}: {package.how_to_install}")
            if asked is True:
                names = (package.title,)
            elif problem:
                notes.append(f"Warning: {problem}, so it is not used.")
            elif is_available:
                names = (package.title, PLAIN)
            else:
                missing[package.title] = package
        layers = {
            traits.layer_of(name)
            for name, sites in traits.recurrent.items()
            for site in sites
            if site.operation is operation
        }
        choices.append(KernelChoice(operation.title, tuple(sorted(layers)), names[0], names))
    how_to_plan = "" if hardware.is_real else " To plan for that, add train.scan_kernels=true."
    # Write one note, with its own install command, for each missing package. If a single command installed them all,
    # one package's failed build would stop the others from being installed.
    for package in missing.values():
        plain = " and ".join(f"the {operation.title}" for operation in operations if operation.package is package)
        notes.append(
            f"Without {package.title}, {plain} is priced in plain PyTorch, which is slower. To install it: "
            f"{package.how_to_install}.{how_to_plan}"
        )
    return choices, notes


def _recurrent_obstacle(operation: Operation, traits: Traits, hardware: Hardware, precision: Precision) -> str | None:
    """Return the reason why the fused kernel for `operation` cannot run, or None if it can.

    The reason is worded to follow the package's name in a message, as in "needs 16-bit precision".
    """
    if not hardware.is_ampere_or_later or precision == "fp32":
        return "needs 16-bit precision on an Ampere card or later"
    obstacles = (operation.kernel_obstacle(site) for site in traits.recurrent_sites if site.operation is operation)
    return next(filter(None, obstacles), None)


def _recurrent_import_problem(operation: Operation) -> str | None:
    try:
        operation.kernel()
    except Exception as error:  # Catch everything, because importing a compiled extension can raise any exception.
        return f"{operation.package.title} is installed but cannot be imported ({first_line(error)})"
    return None


def usable_kernels(asked: str, needs: KernelNeeds) -> tuple[list[str], list[str]]:
    """List the attention kernels that this machine can import, with a note on each package that is broken."""
    kernels = candidate_kernels(asked, needs, [name for name in PACKAGES if is_installed(name)])
    if asked in PACKAGES and not is_installed(asked):
        raise BadInput(f"model.attention={asked} needs {PACKAGES[asked].title}: {PACKAGES[asked].how_to_install}")
    problems = {name: import_problem(name) for name in kernels if name in PACKAGES}
    broken = {name: problem for name, problem in problems.items() if problem}
    if asked in broken:
        raise BadInput(f"{broken[asked]}. Install it again for this torch, or use model.attention=auto.")
    notes = [f"Warning: {problem}, so it is not used." for problem in broken.values()]
    return [name for name in kernels if name not in broken], notes
