"""Tiny image-text models with real processors, and adapters for them. Nothing here uses shardfit."""

import copy
import json
import re
import string
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedTokenizerFast
from transformers.utils import is_torchvision_available

from tests.support import reference, tiny
from tests.support.image_families import FAMILIES, VOCABULARY

# These match the name of a module or a parameter, with or without the prefix that PEFT adds.
LANGUAGE_MODEL = re.compile(r"\b(language_model|text_model|lm_head)\b")
PROJECTOR = re.compile(r"\b(multi_modal_projector|connector|embed_vision|visual\.merger|deepstack_merger_list\.\d+)\b")
_ENCODER_BLOCK = re.compile(r"\b(visual|vision_tower|vision_model)\.(.*\.)?(blocks|layers?)\.\d+\.")
# As in Gemma's tokenizer, a run of newlines is one token. So the newlines around an image merge with the text's.
_MERGES = [("Ċ", "Ċ"), ("ĊĊ", "ĊĊ"), ("ĊĊ", "Ċ")]  # A byte-level vocabulary spells a newline as Ċ.


def make_image_tokenizer(family):
    """Return a tokenizer that has the family's special tokens, and a token for each other character."""
    traits = FAMILIES[family]
    special = [traits.tokens["pad_token"], "<unk>", *traits.tokens.values(), *traits.unnamed_tokens]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    characters = as_bytes.pre_tokenize_str(string.printable[:97])[0][0]
    symbols = dict.fromkeys([*special, *characters, *map("".join, _MERGES)])
    symbols = [*symbols, *(f"<unused{index}>" for index in range(VOCABULARY - len(symbols)))]
    ids = {symbol: index for index, symbol in enumerate(symbols)}
    backend = Tokenizer(models.BPE(ids, _MERGES, unk_token="<unk>"))
    backend.add_special_tokens(special)
    backend.pre_tokenizer = as_bytes
    backend.decoder = decoders.ByteLevel()
    if traits.adds_bos:
        bos = traits.tokens["bos_token"]
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, ids[bos])])
    usual = {name: token for name, token in traits.tokens.items() if name in ("bos_token", "eos_token", "pad_token")}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=traits.template,
        unk_token="<unk>",
        extra_special_tokens={name: token for name, token in traits.tokens.items() if name not in usual},
        model_input_names=["input_ids", "attention_mask"],
        **usual,
    )


def image_config(family):
    traits, tokenizer = FAMILIES[family], make_image_tokenizer(family)
    config = {
        key: tokenizer.convert_tokens_to_ids(value) if isinstance(value, str) else copy.deepcopy(value)
        for key, value in traits.config.items()
    }
    config["text_config"] |= {"vocab_size": VOCABULARY}
    config["text_config"] |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return AutoConfig.for_model(traits.model_type, **config)


def save_image_model(folder, family, exact_in=torch.float32):
    """Save a random model of one of `FAMILIES`, with its tokenizer, chat template and processor. Returns `folder`."""
    folder = Path(folder)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(image_config(family), dtype=torch.float32)
    with torch.no_grad():  # Weights large enough that wrong pixels, masks or positions show in the loss.
        for name, parameter in model.named_parameters():
            parameter.copy_((parameter + 0.1 * torch.randn_like(parameter)).to(exact_in))
            if family.startswith("gemma4") and name.endswith("q_norm.weight"):  # Nothing else scales its scores.
                parameter.mul_(0.25)
    model.save_pretrained(folder)
    if family == "qwen3_vl_moe":  # The published files hold the experts transposed.
        stored = load_file(folder / "model.safetensors")
        stored |= {key: tensor.mT.contiguous() for key, tensor in stored.items() if ".experts." in key}
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
    make_image_tokenizer(family).save_pretrained(folder)
    _save_processor(folder, FAMILIES[family])
    return folder


def _save_processor(folder, traits):
    """Write the processor's files directly, since some processors cannot be built without torchvision."""
    files = {"preprocessor_config.json": traits.image_processor}
    if traits.video_processor:
        files["video_preprocessor_config.json"] = traits.video_processor
    if traits.processor:
        files["processor_config.json"] = traits.processor
    if traits.model_type == "gemma4":  # It is published with the settings of every part in one file.
        parts = {"image_processor": traits.image_processor, "video_processor": traits.video_processor}
        files = {"processor_config.json": traits.processor | parts}
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings | {"processor_class": traits.processor_class}, indent=2))


class _IgnoresVideo(transformers.ProcessorMixin):
    """Receives the arguments that a stock processor passes on to its base class."""

    def __init__(self, *args, video_processor=None, **kwargs):
        super().__init__(*args, **kwargs)


def load_processor(folder):
    """Load the stock processor of a model's folder. Without torchvision, its part for video is left out."""
    if is_torchvision_available():
        return AutoProcessor.from_pretrained(folder)
    files = [Path(folder) / name for name in ("processor_config.json", "preprocessor_config.json")]
    settings = json.loads(next(filter(Path.exists, files)).read_text())
    stock = getattr(transformers, settings["processor_class"])
    if "video_processor" not in stock.get_attributes():
        return AutoProcessor.from_pretrained(folder)
    parts = [name for name in stock.get_attributes() if name != "video_processor"]

    class WithoutVideo(stock, _IgnoresVideo):
        @classmethod
        def get_attributes(cls):
            return parts

        @classmethod
        def from_args_and_dict(cls, args, processor_dict, **kwargs):
            names = stock.__init__.__code__.co_varnames
            settings = {key: value for key, value in processor_dict.items() if key in names}
            return cls(**settings | dict(zip(parts, args, strict=True)) | {"video_processor": None})

    return WithoutVideo.from_pretrained(folder)


def freeze_vision(model, vision):
    """Freeze the parameters that `method.vision` does not train, in a model that has no adapter."""
    for name, parameter in model.named_parameters():
        is_trained = (
            vision == "all" or LANGUAGE_MODEL.search(name) or (vision == "projector" and PROJECTOR.search(name))
        )
        if not is_trained:
            parameter.requires_grad_(False)
    return model


def save_image_adapter(folder, model_folder, exact_in=torch.float32, vision="frozen", **options):
    """Save an adapter on the language model, which also has what `method.vision` trains."""
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(model_folder))
    targets = reference.layer_linears(model)
    modules = dict(model.named_modules())
    if vision != "frozen":
        options["modules_to_save"] = [name for name in modules if re.search(PROJECTOR.pattern + "$", name)]
    if vision == "all":
        targets += [name for name in modules if _ENCODER_BLOCK.search(name) and type(modules[name]) is torch.nn.Linear]
    return tiny.save_adapter(folder, model_folder, exact_in, linears=targets, **options)
