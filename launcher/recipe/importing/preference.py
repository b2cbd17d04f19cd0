"""Importing preference-tuning settings. Most are the same in every tool, because the tools pass them on to TRL."""

from typing import Any

from launcher.errors import BadInput
from launcher.recipe.importing import jobs
from launcher.recipe.importing.conversion import Conversion

_DPO_LOSSES = ("sigmoid", "hinge", "ipo")


def unsupported(setting: str, kind: Any) -> BadInput:
    """Return the error that refuses a preference objective which shardfit does not have."""
    job = jobs.job_named(str(kind)) or jobs.OTHER_OBJECTIVE
    return jobs.refusal(job, f"{setting} is {kind}")


def carry_dpo(made: Conversion, beta: float, losses: Any, weights: Any = None, sft_weight: float = 0) -> None:
    """Set the recipe's objective to DPO, with the imported loss settings.

    `losses` names one DPO loss, such as `sigmoid`. As in TRL, it may be a list that adds a supervised loss, such as
    `[sigmoid, sft]`. `weights` gives the weight of each loss in the list.
    """
    names = [str(name) for name in listed(losses)]
    try:
        weighted = dict(zip(names, map(float, listed(weights or [1] * len(names))), strict=True))
    except (TypeError, ValueError):
        raise BadInput(f"the {made.tool} settings should have one number as the weight of each loss.") from None
    sft_weight += weighted.pop("sft", 0)
    if len(weighted) != 1 or not weighted.keys() <= {*_DPO_LOSSES} or set(weighted.values()) != {1}:
        raise jobs.refusal(jobs.OTHER_PREFERENCE, f"DPO with the losses {weighted}")
    made.set("objective.name", "dpo")
    made.set("objective.beta", beta, "beta")
    made.set("objective.loss", *weighted)
    made.set("objective.sft_weight", sft_weight or None)


def carry_simpo(made: Conversion, beta: float, margin: float) -> None:
    made.set("objective.name", "simpo")
    made.set("objective.beta", beta, "beta")
    made.set("objective.margin", margin, "simpo_gamma")


def carry_orpo(made: Conversion, beta: float) -> None:
    made.set("objective.name", "orpo")
    made.set("objective.beta", beta, "beta")


def carry_trls_simpo(made: Conversion, beta: float) -> None:
    """Import the settings of TRL's CPOTrainer with the SimPO loss.

    That trainer adds a supervised loss term unless `cpo_alpha` is 0. shardfit has no such term, and reports the
    difference.
    """
    carry_simpo(made, beta, made.number("simpo_gamma", default=0.5))
    if weight := made.number("cpo_alpha", default=1):
        made.lose("cpo_alpha", weight, "SimPO here has no supervised term")


def carry_kto(made: Conversion, beta: float, desirable_weight: float, undesirable_weight: float) -> None:
    made.set("objective.name", "kto")
    made.set("objective.beta", beta, "beta")
    made.set("objective.desirable_weight", desirable_weight, "desirable_weight")
    made.set("objective.undesirable_weight", undesirable_weight, "undesirable_weight")
    made.notes.append(
        f"{made.tool} takes KTO's baseline from the mismatched replies of each micro-batch. Here it comes from those "
        "of the whole step."
    )


def has_pairs(made: Conversion) -> bool:
    return made.get("objective.name") in ("dpo", "simpo", "orpo")


def compares_replies(made: Conversion) -> bool:
    return has_pairs(made) or made.get("objective.name") == "kto"


def note_unused_smoothing(made: Conversion, name: str) -> None:
    if doubt := made.number(name, default=0):
        made.ignore(name, doubt, "TRL 1 ignores it under these losses; objective.label_smoothing applies it")


def suit_to_comparisons(made: Conversion) -> None:
    """Adjust an imported recipe for pairs or rated rows: turn off dropout and packing, and unset `data.train_on`."""
    if dropout := made.get("method.dropout"):
        made.ignore("lora_dropout", dropout, "dropout is off for this objective, as TRL turns it off")
        made.set("method.dropout", 0)
    made.take_if("disable_dropout", True)
    made.unset("data.train_on")
    # Turn packing off, so that the batch size counts pairs or rows, as it does in the other tools.
    made.set("data.packing", False)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else str(value).replace(",", " ").split()
