"""Importing transformers' TrainingArguments, which TRL, LLaMA-Factory and most training scripts accept."""

import re
from typing import Any

from launcher.recipe.importing.conversion import Conversion
from launcher.recipe.importing.dropped import is_off

EVAL_STRATEGY = ("eval_strategy", "evaluation_strategy")


def carry_training(made: Conversion, number: Any, usual_schedule: str) -> None:
    """Convert the transformers `TrainingArguments` in another tool's config, such as TRL's, to recipe keys.

    `number(name)` returns the value of a numeric setting, or that tool's default if the config omits the setting.
    """
    epochs, steps = number("num_train_epochs"), number("max_steps", 0)
    made.set(*(("train.steps", steps) if steps > 0 else ("train.epochs", epochs)))
    made.set("train.seed", number("seed", 42))
    if clip := number("max_grad_norm", 1):
        made.set("train.clip", clip)
    else:
        made.set_null("train.clip")
    made.carry_optimizer("optim", default="adamw_torch")
    made.set("optimizer.lr", number("learning_rate"), "learning_rate")
    made.set("optimizer.weight_decay", number("weight_decay"))
    made.set("optimizer.eps", number("adam_epsilon"))
    if made.peek("adam_beta1", "adam_beta2"):
        made.set("optimizer.betas", [number("adam_beta1", 0.9), number("adam_beta2", 0.999)])
    _schedule(made, number, usual_schedule)
    _evaluation(made)
    if made.peek("save_strategy") in (None, "steps") and str(made.peek("save_steps")).isdecimal():
        made.carry_number("output.save_every", "save_steps")
        made.take("save_strategy")
    if str(made.peek("save_total_limit")).strip("0").isdecimal():
        made.set("output.keep", number("save_total_limit"))
    made.carry_best_step()
    made.carry("output.dir", "output_dir")
    trackers = made.take("report_to", default="")
    made.carry_trackers("report_to", re.findall(r"\w+", str(trackers)))
    made.take_if("average_tokens_across_devices", True)
    for name in ("do_train", "train"):
        made.take(name)


def _schedule(made: Conversion, number: Any, usual_schedule: str) -> None:
    schedule = str(made.take("lr_scheduler_type", default=usual_schedule))
    if schedule == "cosine_with_min_lr":
        schedule = "cosine"
        share = made.number("lr_scheduler_kwargs.min_lr_rate", default=0)
        floor = made.number("lr_scheduler_kwargs.min_lr", default=share * made.get("optimizer.lr"))
        made.set("optimizer.min_lr", float(f"{floor:.6g}") or None)
    ratio = number("warmup_ratio")
    made.carry_schedule("lr_scheduler_type", schedule, number("warmup_steps") or ratio)


def _evaluation(made: Conversion) -> None:
    strategy = made.peek(*EVAL_STRATEGY)
    if not made.get("data.eval_path") and not made.get("data.eval_fraction"):
        if not is_off(strategy):
            name = next(name for name in EVAL_STRATEGY if made.is_on(name))
            made.ignore(name, strategy, "nothing is evaluated until data.eval_path or data.eval_fraction is set")
    elif strategy == "epoch":
        made.take(*EVAL_STRATEGY)
    elif strategy in (None, "steps") and str(made.peek("eval_steps")).isdecimal():
        made.carry_number("train.eval_every", "eval_steps")
        made.take(*EVAL_STRATEGY)
