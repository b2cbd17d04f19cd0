"""The kinds of job that cannot be imported, and how to recognise them from a program's name or settings."""

import re
from dataclasses import dataclass
from typing import Any

from launcher.errors import BadInput
from launcher.recipe.importing.commands import Command
from launcher.recipe.importing.dropped import is_off

_OBJECTIVES = "shardfit has supervised fine-tuning, DPO (sigmoid, hinge, ipo), SimPO, ORPO, KTO, distillation and GRPO."
_CAUSAL = "shardfit trains decoder-only language models to predict the next token."
# "Distill" after "R1" does not indicate distillation, because R1-Distill is the name of a family of models.
_NOT_R1 = "(?<!r1 )"
# Maps each of TRL's trainers that can be imported to the words that name it. The first match counts.
_TRAINER_WORDS = {
    "grpo": "grpo|gspo",
    "gkd": "gkd",
    "distillation": f"{_NOT_R1}distillation",
    "kto": "kto(?! pair)",
    **{trainer: trainer for trainer in ("simpo", "orpo", "cpo", "dpo", "sft")},
}


@dataclass(frozen=True)
class Job:
    what: str
    instead: str
    # Regular expressions that recognise this kind of job. `words` is matched against the parts of a program's name,
    # such as `grpo` in run_grpo.py. `flags` is matched against the whole name of each flag.
    words: str = ""
    flags: str = ""
    # The job can be imported if the command names one of these trainers. Without that, its loss is not known.
    trainers: tuple[str, ...] = ()


OTHER_ONLINE_RL = Job(
    "online reinforcement learning other than plain GRPO",
    _OBJECTIVES,
    words=r"ppo|rloo|gmpo|gfpo|gdpo|dapo|a2po|papo|sdpo|xpo|ebft|nash ?md|online ?dpo|reinforce|openenv|openreward|"
    r"nemo gym|async grpo|grpo (agent|with replay)|gspo token",
    flags=r"(num_)?ppo_\w+|total_episodes|(init_)?kl_coef|missing_eos_penalty|judge|\w*rollout\w*|"
    r"advantage_estimator|env_(urls?|mode|host)|max_tool_calling_iterations",
)
LEARNED_REWARD = Job(
    "online reinforcement learning from a reward model",
    "GRPO here takes a task metric or a Python function as its reward, and a function may ask a model.",
    flags="reward_(model(_path|_name(_or_path)?)?|pretrain)",
)
ONLINE_RL = Job(
    "online reinforcement learning",
    "The importer knows the GRPO of TRL and Axolotl. If the program uses TRL's GRPOTrainer, add --trainer grpo.",
    words=r"\w*grpo|gspo|rl|rlhf|rlvr",
    flags="num_generations|reward_(funcs?|weights)|importance_sampling_level",
    trainers=("grpo",),
)
GENERATING = Job(
    "training on text that the model generates as it goes",
    _OBJECTIVES,
    flags=r"use_vllm|vllm_\w+",
    trainers=("grpo", "gkd", "distillation"),
)
OTHER_DISTILLATION = Job(
    "another kind of distillation",
    "Distillation here matches one local teacher, which has the student's tokens, on the replies in the data.",
    words="gold|minillm|opd|sdft|ssd|(async|server|self) distil+(ation)?",
    flags=r"use_(teacher_server|uld_loss)|teacher_(model_)?server\w*",
)
DISTILLATION = Job(
    "distillation",
    "The importer knows that of TRL and Axolotl. If the program uses TRL's GKDTrainer or DistillationTrainer, add "
    "--trainer gkd or --trainer distillation.",
    words=rf"{_NOT_R1}distil+(ation|er|ing)?|kd|gkd",
    flags=r"teacher\w*|(use_|seq_)?(kd|distil+(ation)?)(_\w+)?|student_model\w*",
    trainers=("gkd", "distillation"),
)
OTHER_UNPAIRED = Job("tuning on unpaired examples by another loss than KTO's", _OBJECTIVES, words="bco(?! pair)")
KTO = Job(
    "KTO",
    "If the program uses TRL's KTOTrainer, add --trainer kto.",
    words="kto(?! pair)",
    flags=r"(un)?desirable_weight|kto_\w+",
    trainers=("kto",),
)
OTHER_PREFERENCE = Job("another kind of preference tuning", _OBJECTIVES, words="tpo|mpo|sppo|spin", flags=r"tpo_\w+")
OTHER_OBJECTIVE = Job("another objective", _OBJECTIVES)
REWARD_MODEL = Job(
    "training a reward model",
    _CAUSAL,
    words="rewards?|rm|prm|orm|bradley terry|stepwise supervised",
    flags="center_rewards_coefficient|step_separator|train_on_last_step_only",
)
VIDEO_OR_AUDIO = Job(
    "training on video or audio",
    "shardfit trains on text and images.",
    words="videos?|audio|speech|asr|tts|whisper",
    flags=r"(video|audio)s?(_\w+)?",
)
OTHER_IMAGE_TRAINING = Job(
    "training on images in a way that the importer does not know",
    "It knows the image jobs of LLaMA-Factory, Axolotl and TRL. For others, write a recipe by hand.",
    words="vlms?|vl|vsft|vision|visual|images?|multimodal|mllm|llava|object detection",
    flags=r"images?(_\w+)?|vision_tower|(tune_)?mm_\w+|(max|min)_pixels",
)
FROZEN_LANGUAGE_MODEL = Job(
    "training with the language model frozen",
    "shardfit always trains the language model, whole or with an adapter.",
)
CLASSIFIER = Job(
    "training a classifier or a regression model",
    _CAUSAL,
    words=r"classif\w+|regression|(seq|token) cls|glue|xnli|ner|swag|run qa|extractive qa|tabular",
    flags="num_labels|num_classes|problem_type|label_column_name",
)
EMBEDDING = Job(
    "training an embedding model or a reranker",
    _CAUSAL,
    words=r"contrastive|rerank(er)?|embedding model|sentence transformers?|feature extraction",
    flags=r"(sentence_)?pooling_method|negatives_cross_device",
)
ENCODER = Job(
    "training an encoder or an encoder-decoder model",
    _CAUSAL,
    words="mlm|masked lm|seq2seq|seq 2 seq|t5|run (summarization|translation)",
    flags="mlm(_probability)?|is_encoder_decoder",
)
DIFFUSION = Job("training a diffusion model", _CAUSAL, words="diffusion|dreambooth")
FROM_SCRATCH = Job(
    "pre-training from scratch",
    "shardfit fine-tunes a pretrained model.",
    words="scratch",
    flags="(train_)?from_scratch|reinit_weights|random_init",
)
MERGING = Job(
    "merging, converting or quantizing a model",
    "To merge an adapter, use `shardfit export --merge`.",
    words="merge|mergekit|export|convert|quantize|apply (lora|delta)",
    flags="merge_method|export_dir|export_quantization_bit",
)
EVALUATION = Job(
    "evaluation without training",
    "Use `shardfit evaluate` for a model's loss.",
    words="eval|evaluate|evaluation|lighteval|benchmark",
    flags="eval_only|only_eval|num_fewshot",
)
INFERENCE = Job(
    "inference or prediction without training",
    "Use `shardfit generate` for a model's replies.",
    words="infer|inference|predict|generate|run generation|serve|server|api|webchat|webui|(cli|lmf|trl) chat",
    flags="inference(_only)?|predict_only|infer_backend|deploy",
)
PREPARATION = Job(
    "preparing data without training", "`shardfit train` tokenizes its data.", words=r"preprocess|(pre)?tokenize"
)

_NO_TRAINING = (MERGING, EVALUATION, INFERENCE, PREPARATION)
# The unsupported kinds of training. A command is tested against them in this order, and the first match is reported. A
# distillation or online RL command may mention a reward model too. REWARD_MODEL comes after those, so that such a
# command is not reported as training a reward model. OTHER_IMAGE_TRAINING comes last, because any of the others may use
# images too.
_TRAINING = (
    OTHER_DISTILLATION,
    DISTILLATION,
    OTHER_ONLINE_RL,
    LEARNED_REWARD,
    ONLINE_RL,
    OTHER_UNPAIRED,
    KTO,
    REWARD_MODEL,
    VIDEO_OR_AUDIO,
    OTHER_PREFERENCE,
    CLASSIFIER,
    EMBEDDING,
    ENCODER,
    DIFFUSION,
    FROM_SCRATCH,
    GENERATING,
    OTHER_IMAGE_TRAINING,
)
# Matches the names of flags whose value says what kind of job this is, as in `--stage ppo`.
_SELECTORS = re.compile(
    r"trainer(_type|_cls)?|stage|rl|rlhf_type|(lora_)?task(_type)?|algo(rithm)?|objective|loss_type|"
    r"(train(ing)?_)?(type|mode|method)"
)


def refusal(job: Job, evidence: str, otherwise: str = "") -> BadInput:
    """Return the error to raise when an imported config is for a kind of job that shardfit cannot do.

    `evidence` says how the job was recognised. `otherwise` says what the user can do if it was recognised wrongly.
    """
    return BadInput(f"these settings are for {job.what} ({evidence:.120}). {job.instead} {otherwise}".rstrip())


def has_word(name: str, words: str) -> bool:
    """Return whether a name contains a whole word or phrase that matches a regular expression.

    `words` is the regular expression. `name` is split into words at punctuation and at CamelCase boundaries, so `grpo`
    matches both `run_grpo-7b` and `GRPOTrainer`.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[\W_]+", " ", name).lower()
    return bool(words and re.search(rf"\b({words})\d*\b", spaced))


def says_training(name: str) -> bool:
    return has_word(name, r"train(ing)?|fine ?tun(e|ing)|tune")


def objective_named(name: str) -> str | None:
    """Return the objective in a program's or trainer's name, such as `dpo` for `run_dpo`, if shardfit can import it."""
    return next((trainer for trainer, words in _TRAINER_WORDS.items() if has_word(name, words)), None)


def trainer_of(command: Command, flags: dict[str, Any]) -> str | None:
    """Return the trainer that a command names, by a flag or by its program's name."""
    written = flags.get("trainer") or flags.get("rlhf_type") or flags.get("stage")
    return str(written) if written else objective_named(command.name)


def trains_nothing(name: str) -> bool:
    return job_named(name) in _NO_TRAINING


def job_named(name: str) -> Job | None:
    jobs = _TRAINING if says_training(name) else _NO_TRAINING + _TRAINING
    return next((job for job in jobs if has_word(name, job.words)), None)


def refuse_by_name(command: Command) -> None:
    job = job_named(command.name)
    # Let a name such as sft_vlm.py pass, because shardfit can import TRL's image scripts. If the script turns out not
    # to be TRL's, `from_flags` refuses it.
    if job is OTHER_IMAGE_TRAINING and objective_named(command.name):
        return
    if job and trainer_of(command, command.flags) in job.trainers:
        return
    # A program that has an `rlhf_type` flag can run several kinds of job, so its name does not show which one this
    # command runs. The flag's value does, and that value is checked elsewhere.
    if job and "rlhf_type" not in command.flags:
        otherwise = "If the name misleads, leave the program out and give only its flags, after --."
        raise refusal(job, f"the program is {command.program.rpartition('/')[2]}", otherwise)


def refuse_by_surroundings(command: Command) -> None:
    """Raise BadInput if a file or folder name suggests an unsupported job, as `grpo` does in `python grpo/train.py`.

    The names in `command.surroundings` are checked. They are needed when the program's own name is generic.
    """
    for name in command.surroundings:
        # A folder that is named just "scratch" is a cluster's scratch space, and does not mean training from scratch.
        if (job := job_named(name)) in _TRAINING and name != "scratch":
            raise refusal(job, f"by the name {name}", "If the name misleads, add --trainer sft, dpo, simpo or orpo.")


def refuse_by_flags(flags: dict[str, Any], trainer: str | None = None) -> None:
    """Raise BadInput if a command's flags show a job that shardfit cannot do.

    Either a flag's value names such a job, as in `--stage ppo`, or the flag exists only for such a job.
    `trainer` is the trainer that the command names, if any.
    """
    given = {name: value for name, value in flags.items() if not is_off(value)}
    for name, value in given.items():
        # GRPO's loss types are named after algorithms, as `dapo` is.
        is_selector = _SELECTORS.fullmatch(name) and (name, trainer) != ("loss_type", "grpo")
        if is_selector and isinstance(value, str) and (job := job_named(value)) and trainer not in job.trainers:
            raise refusal(job, f"{name} is {value}", f"If {name} means something else there, remove it.")
    for job in _TRAINING + _NO_TRAINING:
        for name in given:
            if re.fullmatch(job.flags, name) and trainer not in job.trainers:
                raise refusal(job, f"{name} is set", f"If the program ignores {name}, remove it.")
