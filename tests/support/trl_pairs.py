"""TRL's DPOTrainer and KTOTrainer on given token ids. They take only text, so each id is written as a word."""

import numpy as np
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import DPOTrainer, GRPOTrainer, KTOTrainer


def pair_trainer(model, config, pairs, stored_in=None, **options):
    """To score ahead on several ranks, TRL needs the rows `stored_in` a folder that they share."""

    def as_text(pair):
        length = pair["chosen_labels"].count(-100)
        parts = {side: pair[f"{side}_input_ids"][length:] for side in ("chosen", "rejected")}
        parts["prompt"] = pair["chosen_input_ids"][:length]
        return {part: _words(ids) for part, ids in parts.items()}

    tokenizer = _tokenizer(max(token for pair in pairs for ids in pair.values() for token in ids))
    rows = _data_set(list(map(as_text, pairs)), config, stored_in)
    return DPOTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer, **options)


def rated_trainer(model, config, rated, stored_in=None, **options):
    """TRL shuffles the rows once, so they are given in the order that its shuffle turns into the order of `rated`."""

    def as_text(row):
        ids, length = row["input_ids"], row["labels"].count(-100)
        return {"prompt": _words(ids[:length]), "completion": _words(ids[length:]), "label": row["desirable"]}

    shuffled = Dataset.from_dict({"row": range(len(rated))}).shuffle(seed=config.seed)["row"]
    rows = _data_set([as_text(rated[number]) for number in np.argsort(list(shuffled))], config, stored_in)
    tokenizer = _tokenizer(max(max(row["input_ids"]) for row in rated))
    return KTOTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer, **options)


def reward_trainer(model, config, prompts, reward, vocabulary, **options):
    """`prompts` are lists of token ids, and `reward` is a function of the replies."""
    rows = Dataset.from_list([{"prompt": _words(ids)} for ids in prompts])
    tokenizer = _tokenizer(vocabulary - 1)
    tokenizer.eos_token = "pad"
    tokenizer.padding_side = "left"
    return GRPOTrainer(model, reward, config, train_dataset=rows, processing_class=tokenizer, **options)


def _words(ids):
    return "".join(f"{token} " for token in ids)


def _tokenizer(largest):
    words = Tokenizer(models.WordLevel({str(token): token for token in range(1, largest + 1)} | {"pad": 0}, "pad"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    tokenizer.eos_token = ""  # So that TRL adds none.
    return tokenizer


def _data_set(rows, config, stored_in):
    data_set = Dataset.from_list(rows)
    if not stored_in:
        return data_set
    with config.main_process_first():
        if not stored_in.exists():
            data_set.save_to_disk(stored_in)
    return Dataset.load_from_disk(stored_in)
