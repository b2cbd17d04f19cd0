"""Importing the data sets of an Axolotl config, and the options for reading them."""

from pathlib import PurePath
from typing import Any

from launcher.recipe.importing import axolotl_images, jobs, preference
from launcher.recipe.importing.conversion import Conversion
from launcher.recipe.importing.sources import carry_held_out, entries_of, load_dataset_sources

_FORMATS = {
    "alpaca": "alpaca",
    "sharegpt": "messages",
    "chat_template": "messages",
    "completion": "text",
    "pretrain": "text",
}
_PAIR_TYPES: tuple[Any, ...] = (None, {}, "chat_template", "chat_template.default", "chat_template.argilla_chat")
# Maps each option of an Axolotl data set to the values that match shardfit's own behaviour. An option with such a value
# need not be reported as dropped.
_USUAL = {
    "roles_to_train": (["assistant"], ["gpt"], ["gpt", "assistant"], ["assistant", "gpt"]),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "chat_template": ("tokenizer_default",),
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value"),
    "message_property_mappings": ({"role": "role", "content": "content"}, {"role": "from", "content": "value"}),
}
_USUAL_ROLES = {
    "system": ("system",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model"),
    "tool": ("tool", "observation", "ipython"),
}


def carry_data(made: Conversion) -> None:
    _carry_sources(made, "data.path", "datasets")
    _carry_sources(made, "data.eval_path", "test_datasets")
    _carry_pretraining_data(made)
    _carry_length(made)
    made.set("data.packing", bool(made.take("sample_packing")))
    made.set("data.train_on", "all" if made.take("train_on_inputs") else None)
    carry_held_out(made, "val_set_size")
    made.carry("data.chat_template", "chat_template_jinja")
    if made.get("data.chat_template") or made.peek("chat_template") in ("tokenizer_default", "jinja"):
        made.take("chat_template")
    made.carry_template("chat_template")
    made.carry("data.template_args", "chat_template_kwargs")
    made.carry_system_prompt()


def _carry_length(made: Conversion) -> None:
    if made.get("objective.name") == "grpo":
        made.ignore_matching("sequence_len|excess_length_strategy", "Axolotl keeps GRPO's prompts whole")
        return
    # Axolotl applies `sequence_len` while it prepares the data, and image jobs usually skip that step.
    if axolotl_images.reads_images(made) and made.is_on("skip_prepare_dataset"):
        made.ignore_matching("sequence_len|excess_length_strategy", "Axolotl keeps this job's examples whole")
        return
    made.carry_number("data.max_length", "sequence_len", default=512)
    if not made.take_if("excess_length_strategy", "truncate"):
        made.take_if("excess_length_strategy", "drop")
        made.notes.append("Axolotl drops an example longer than sequence_len. Here it is cut, and counted.")


def _carry_sources(made: Conversion, key: str, name: str) -> None:
    sources = [source for place, entry in entries_of(made, name).items() for source in _sources(made, place, entry)]
    made.set(key, sources or None, name)


def _carry_pretraining_data(made: Conversion) -> None:
    """Convert Axolotl's `pretraining_dataset` to `data.path`.

    When that setting is present, Axolotl ignores `datasets` and reads only the first entry of `pretraining_dataset`.
    """
    name = "pretraining_dataset"
    if not made.is_on(name):
        return
    is_path = isinstance(made.peek(name), str)
    entry = {"path": made.take(name)} if is_path else next(iter(entries_of(made, name).values()))
    made.set("data.path", _sources(made, f"{name}[0]", {"type": "pretrain"} | entry), name)
    made.notes.append(f"Axolotl streams {name}. Here it is all read before training, so set data.limit if it is large.")


def _sources(made: Conversion, name: str, entry: dict[str, Any]) -> list[dict[str, Any]]:
    path = str(entry.pop("path"))
    kind = entry.pop("type", None)
    if jobs.has_word(str(kind), "bradley terry|stepwise supervised"):
        raise jobs.refusal(jobs.REWARD_MODEL, f"{name}.type is {kind}")
    objective = made.get("objective.name")
    shape = ""
    if preference.has_pairs(made):
        shape = "preference"
        columns = _pair_columns(made, name, entry, kind)
    elif objective == "kto":
        columns = _rated_columns(made, name, kind)
    elif objective == "grpo":
        columns = {}
        if kind:
            made.lose(f"{name}.type", kind, "no code is run on the data; data.columns names the prompt's column")
    else:
        if objective == "distill" and str(kind).startswith("axolotl.integrations.kd.chat_template"):
            kind = "chat_template"
            entry.pop("logprobs_field", None)
        shape = _FORMATS.get(str(kind), "")
        columns = {
            "messages": entry.pop("field_messages", None),
            "tools": entry.pop("field_tools", None),
            "text": entry.pop("field", None) or entry.pop("text_column", None),
        }
    if kind and not shape and objective not in ("kto", "grpo"):
        made.lose(f"{name}.type", kind, "the shape is found from the columns; data.columns maps other names")
    elif shape == "alpaca":
        made.notes.append("Alpaca examples go through the model's chat template, and not Alpaca's own prompt.")
    files = entry.pop("data_files", None)
    split = entry.pop("split", None)
    if name.startswith("test_") and not files and not PurePath(path).suffix:
        split = split or "test"
    sources = load_dataset_sources(
        made,
        name,
        path,
        files=files,
        split=split,
        revision=entry.pop("revision", None),
        format=shape,
        subset=entry.pop("name", None),
        columns={part: column for part, column in columns.items() if column},
    )
    made.leave(name, _unusual(entry))
    return sources


def _pair_columns(made: Conversion, name: str, entry: dict[str, Any], kind: Any) -> dict[str, Any]:
    fields = kind if isinstance(kind, dict) else entry
    turns = entry.pop("field_messages", None)
    columns = {part: fields.pop(f"field_{part}", None) for part in ("prompt", "system", "chosen", "rejected")}
    columns["prompt"] = columns["prompt"] or turns
    if kind not in _PAIR_TYPES:
        made.lose(f"{name}.type", kind, "the pairs go through the model's chat template")
    return columns


def _rated_columns(made: Conversion, name: str, kind: Any) -> dict[str, Any]:
    """Return the columns of a data set for KTO, whose `type` is a mapping of fields or the name of a prompt format."""
    if not isinstance(kind, dict):
        if kind:
            made.lose(f"{name}.type", kind, "the rows go through the model's chat template")
        return {"messages": "completion"} if str(kind).endswith(".argilla_chat") else {}
    formats = {key: value for key, value in kind.items() if not str(key).startswith("field_")}
    made.lose(f"{name}.type", formats or kind, "the rows go through the model's chat template")
    return {part: kind.get(f"field_{part}") for part in ("prompt", "system", "completion", "label")}


def _unusual(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the options of an Axolotl data set that differ from shardfit's own behaviour."""
    options = {key: value for key, value in entry.items() if value not in _USUAL.get(key, ())}
    options.pop("ds_type", None)  # `ds_type` is not needed, because shardfit detects a file's format itself.
    # The options `field_thinking` and `template_thinking_key` make Axolotl rename the key that holds a turn's
    # reasoning. shardfit cannot rename it. If both options give the same name, nothing is renamed, so do not report
    # them as dropped.
    if options.get("field_thinking") == options.get("template_thinking_key"):
        options.pop("field_thinking", None)
        options.pop("template_thinking_key", None)
    if isinstance(roles := options.get("roles"), dict):
        options["roles"] = {role: names for role, names in roles.items() if not _are_usual_names(role, names)}
    return options


def _are_usual_names(role: str, names: Any) -> bool:
    return isinstance(names, list) and all(name in _USUAL_ROLES.get(role, ()) for name in names)
