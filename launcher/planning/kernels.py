"""Which kernels a job's attention, scans and convolutions get on its hardware."""

from functools import cache
from importlib.util import find_spec

from launcher.errors import BadInput, Refusal, first_line
from launcher.hardware.devices import Hardware
from launcher.kernels.attention.backends import KernelNeeds, candidate_kernels
from launcher.kernels.attention.backends.packages import PACKAGES, import_problem, is_installed
from launcher.kernels.recurrent.operations import Operation
from launcher.model.traits import AttentionSite, Traits
from launcher.parallel.plans import ATTENTION, PLAIN, KernelChoice, Precision

# Some kernels, and the plan's notes on them.
Chosen = tuple[list[KernelChoice], list[str]]


def choose_attention(asked: str, traits: Traits, hardware: Hardware, precision: Precision) -> Chosen:
    """List for each set of layers the attention kernels that may run it, fastest first."""
    if not traits.attention and asked != "auto":
        why = f"must use its own attention, because {traits.cannot_pack}" if traits.cannot_pack else "has no attention"
        raise Refusal("unsupported", f"this model {why}.")

    @cache
    def able(needs: KernelNeeds) -> tuple[list[str], list[str]]:
        return usable_kernels(asked, needs) if hardware.is_real else (candidate_kernels(asked, needs, [asked]), [])

    by_layer: dict[int, list[AttentionSite]] = {}
    for name, site in traits.attention.items():
        by_layer.setdefault(traits.layer_of(name), []).append(site)
    alike: dict[tuple[str, ...], list[int]] = {}
    notes: list[str] = []
    for layer, sites in by_layer.items():
        needs = KernelNeeds(
            capability=hardware.oldest_capability,
            is_16_bit=precision != "fp32",
            head_dim=max(site.head_dim for site in sites),
            softcap=any(site.softcap for site in sites),
            dropout=any(site.dropout for site in sites),
        )
        names, broken = able(needs)
        alike.setdefault(tuple(names), []).append(layer)
        notes += [note for note in broken if note not in notes]
    return [KernelChoice(ATTENTION, tuple(layers), names[0], names) for names, layers in alike.items()], notes


def choose_recurrent(asked: str | bool, traits: Traits, hardware: Hardware, precision: Precision) -> Chosen:
    """Give each of a hybrid's scans and convolutions its makers' kernel if it can have that, and else plain PyTorch."""
    choices, notes, missing = [], [], {}
    operations = dict.fromkeys(site.operation for site in traits.recurrent_sites)
    for operation in operations:
        package = operation.package
        names: tuple[str, ...] = (PLAIN,)
        obstacle = _recurrent_obstacle(operation, traits, hardware, precision)
        if asked is True and obstacle:
            raise Refusal("unsupported", f"train.scan_kernels=true cannot be used: {package.title} {obstacle}.")
        if asked is not False and not obstacle:
            module = operation.kernel_path[0].partition(".")[0]
            is_at_hand = find_spec(module) is not None if hardware.is_real else package.extra is None
            problem = _recurrent_import_problem(operation) if is_at_hand and hardware.is_real else None
            if asked is True and hardware.is_real and (problem or not is_at_hand):
                cause = problem or f"train.scan_kernels=true needs {package.title}"
                raise BadInput(f"{cause}: {package.how_to_install}")
            if asked is True:
                names = (package.title,)
            elif problem:
                notes.append(f"Warning: {problem}, so it is not used.")
            elif is_at_hand:
                names = (package.title, PLAIN)
            else:
                missing[package.title] = package
        layers = {
            traits.layer_of(name)
            for name, own in traits.recurrent.items()
            for site in own
            if site.operation is operation
        }
        choices.append(KernelChoice(operation.title, tuple(sorted(layers)), names[0], names))
    if missing:
        described = "" if hardware.is_real else " To plan for that, add train.scan_kernels=true."
        for package in missing.values():  # A command for each, since one that fails to compile would stop the others.
            plain = " and ".join(f"the {one.title}" for one in operations if one.package is package)
            notes.append(
                f"Without {package.title}, {plain} is priced in plain PyTorch, which is slower. To install it: "
                f"{package.how_to_install}.{described}"
            )
    return choices, notes


def _recurrent_obstacle(operation: Operation, traits: Traits, hardware: Hardware, precision: Precision) -> str | None:
    if not hardware.is_ampere_or_later or precision == "fp32":
        return "needs 16-bit precision on an Ampere card or later"
    obstacles = (operation.kernel_obstacle(site) for site in traits.recurrent_sites if site.operation is operation)
    return next(filter(None, obstacles), None)


def _recurrent_import_problem(operation: Operation) -> str | None:
    try:
        operation.kernel()
    except Exception as error:  # Compiled extensions fail in many ways.
        return f"{operation.package.title} is installed but cannot be imported ({first_line(error)})"
    return None


def usable_kernels(asked: str, needs: KernelNeeds) -> tuple[list[str], list[str]]:
    """List the attention kernels that this machine can import, with a note on each package that is broken."""
    kernels = candidate_kernels(asked, needs, [name for name in PACKAGES if is_installed(name)])
    if asked in PACKAGES and not is_installed(asked):
        raise BadInput(f"model.attention={asked} needs {PACKAGES[asked].title}: {PACKAGES[asked].how_to_install}")
    broken = {name: problem for name in kernels if name in PACKAGES and (problem := import_problem(name))}
    if asked in broken:
        raise BadInput(f"{broken[asked]}. Install it again for this torch, or use model.attention=auto.")
    notes = [f"Warning: {problem}, so it is not used." for problem in broken.values()]
    return [name for name in kernels if name not in broken], notes
