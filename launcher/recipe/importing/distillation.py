"""Importing distillation from TRL's GKDTrainer and DistillationTrainer, and from Axolotl's plugin.

shardfit minimises an exact KL divergence on the replies in the data. Those tools also train on the student's own
samples, on the Jensen-Shannon divergence, or on stored top-k log-probabilities. Each of these is listed as a change.
"""

from launcher.errors import BadInput
from launcher.recipe.importing import jobs
from launcher.recipe.importing.conversion import Conversion

_ON_THE_DATA = (
    "the student learns on the replies in the data, and not on its own; if the data has only prompts, write replies "
    "with `shardfit generate`"
)
_SAMPLING = (
    r"max_(new_tokens|completion_length)|top_[pk]|min_p|repetition_penalty|generation_kwargs\..+|use_vllm|vllm_\w+|"
    r"cache_implementation|ds3_gather_for_generation|num_completions_to_print"
)


def carry_trls(made: Conversion, trainer: str) -> None:
    """Import the loss of the trainer `gkd` or `distillation`."""
    made.set("objective.name", "distill")
    teacher = made.take("teacher_model_name_or_path")
    if isinstance(teacher, dict) or str(teacher).startswith("{"):
        raise jobs.refusal(jobs.OTHER_DISTILLATION, "teacher_model_name_or_path names several teachers")
    if teacher and (revision := made.take("teacher_model_revision", "teacher_model_init_kwargs.revision")):
        teacher = f"{teacher}@{revision}"
    made.set("objective.teacher", teacher, "teacher_model_name_or_path")
    made.lose_matching(r"teacher_model_init_kwargs\.(quantization_config|load_in).*", "the teacher is not quantized")

    is_gkd = trainer == "gkd"
    _carry_divergence(made, "beta", default=0.5 if is_gkd else 1)
    if on_policy_share := made.number("lmbda", default=0.5 if is_gkd else 1):
        made.lose("lmbda" if is_gkd else "on-policy sampling", on_policy_share if is_gkd else True, _ON_THE_DATA)
    if made.is_on("seq_kd"):
        made.lose("seq_kd", True, "the data's replies are used; `shardfit generate` writes the teacher's")
    if is_gkd:
        made.ignore_matching("temperature", "GKDTrainer samples at this temperature, and takes its loss at 1")
    else:
        made.carry_number("objective.temperature", "temperature", default=1)
        if made.get("objective.temperature") != 1:
            made.notes.append("Here the loss is multiplied by the temperature squared. In TRL it is not.")
    made.ignore_matching(_SAMPLING, "nothing is sampled")


def suit_to_trls(made: Conversion, trainer: str) -> None:
    """Adjust a recipe that is imported from the trainer `gkd` or `distillation`, once its data and method are set."""
    if made.take("disable_dropout", default=trainer == "gkd") and made.get("method.dropout"):
        made.ignore("lora_dropout", made.get("method.dropout"), "TRL turns it off under disable_dropout")
        made.set("method.dropout", 0)
    if trainer == "gkd":  # Its collator takes all turns but the last for the prompt.
        made.set("data.train_on", "last")
    if made.take("shuffle_dataset") is False and trainer == "distillation":
        made.set("data.shuffle", False)
    made.carry("data.template_args", "chat_template_kwargs")


def carry_axolotls(made: Conversion) -> None:
    """Import the settings of Axolotl's KD plugin, whose loss is `kd_alpha` × KL + `kd_ce_alpha` × cross-entropy."""
    made.set("objective.name", "distill")
    made.lose(
        "kd_trainer",
        True,
        "Axolotl reads a teacher's top-k log-probabilities from the data or a server; here objective.teacher names "
        "that model, and its whole vocabulary counts",
    )
    made.ignore_matching(r"kd_(online_\w+|normalize_topk)", "the teacher runs in this job")
    made.lose_matching("kd_temperature_min", "the temperature stays the same")
    _carry_divergence(made, "kd_beta", default=0)
    made.carry_number("objective.temperature", "kd_temperature", default=1)

    kl_weight = made.number("kd_alpha", default=1)
    cross_entropy_weight = made.number("kd_ce_alpha", default=0)
    if kl_weight <= 0:
        raise BadInput(f"kd_alpha is {kl_weight} in the Axolotl settings, so nothing is distilled. Remove kd_trainer.")
    made.set("objective.sft_weight", float(f"{cross_entropy_weight / kl_weight:.6g}") or None, "kd_ce_alpha")
    if kl_weight != 1:
        made.notes.append(
            f"The loss here is Axolotl's divided by kd_alpha, {kl_weight:g}, so that the KL has a weight of 1. Under "
            "Adam, that changes only which gradients are clipped."
        )


def _carry_divergence(made: Conversion, name: str, default: float) -> None:
    """Import a `beta` that runs from the forward KL at 0, through Jensen-Shannon divergences, to the reverse at 1."""
    beta = made.number(name, default=default)
    if not 0 <= beta <= 1:
        raise BadInput(f"{name} is {beta} in the {made.tool} settings, and should be from 0 to 1.")
    divergence = "forward" if beta <= 0.5 else "reverse"
    made.set("objective.divergence", divergence, name)
    if beta not in (0, 1):
        made.lose(name, beta, f"there is no Jensen-Shannon divergence; the {divergence} KL is used")
