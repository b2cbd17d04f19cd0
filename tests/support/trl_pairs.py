"""TRL's DPOTrainer on given token ids. It takes only text, so each id is written as a word."""

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import DPOTrainer


def pair_trainer(model, config, pairs, stored_in=None, **options):
    """To score ahead on several ranks, TRL needs the rows `stored_in` a folder that they share."""

    def as_text(pair):
        length = pair["chosen_labels"].count(-100)
        parts = {side: pair[f"{side}_input_ids"][length:] for side in ("chosen", "rejected")}
        parts["prompt"] = pair["chosen_input_ids"][:length]
        return {part: "".join(f"{token} " for token in ids) for part, ids in parts.items()}

    largest = max(token for pair in pairs for ids in pair.values() for token in ids)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(1, largest + 1)} | {"pad": 0}, "pad"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    tokenizer.eos_token = ""  # So that TRL adds none.
    rows = Dataset.from_list(list(map(as_text, pairs)))
    if stored_in:
        with config.main_process_first():
            if not stored_in.exists():
                rows.save_to_disk(stored_in)
        rows = Dataset.load_from_disk(stored_in)
    return DPOTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer, **options)
