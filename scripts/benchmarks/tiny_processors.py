"""A processor for a tiny image-text model of any type, made from the stock classes. Nothing here uses shardfit."""

import inspect
import json
import re
import string
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.models.auto import feature_extraction_auto, image_processing_auto, processing_auto
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from scripts.benchmarks.tiny_configs import Settings
from scripts.benchmarks.tiny_exceptions import IMAGE_SETTINGS, PLACEHOLDERS, PROCESSOR_OF, PROCESSOR_SETTINGS

# The side of the square image, or of the tile, that a tiny vision tower takes, in patches.
SIDE_IN_PATCHES = 4
# The settings that say how many image tokens the tower makes of one tile.
TOKEN_COUNTS = ("image_seq_length", "image_seq_len", "num_image_tokens", "mm_tokens_per_image", "num_query_tokens")
_TILE_COUNTS = ("max_patches", "max_tiles", "max_num_tiles", "max_crops", "max_slice_nums")
# The processor's arguments that must equal the config's attribute of the same name.
_SHARED_WITH_CONFIG = ("vision_feature_select_strategy", "spatial_merge_size", "downsample_factor", "downsample_rate")
_USUAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>"}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def make_processor(config: Any, tokens_per_tile: int) -> Any:
    """Return a processor whose images suit `config`, with a tokenizer and a chat template."""
    owner = PROCESSOR_OF.get(config.model_type, config.model_type)
    if owner not in processing_auto.PROCESSOR_MAPPING_NAMES:
        raise ValueError("transformers names no processor for it")
    kind = getattr(transformers, processing_auto.PROCESSOR_MAPPING_NAMES[owner])
    if "image_processor" not in kind.get_attributes():
        raise ValueError("its processor takes no images")
    parts = {name: _default_part(name, owner) for name in kind.get_attributes() if "tokenizer" not in name}
    parts |= {name: _tokenizer_for(kind) for name in kind.get_attributes() if "tokenizer" in name}
    defaults = json.loads(parts["image_processor"].to_json_string())
    settings = _image_settings(defaults, config) | IMAGE_SETTINGS.get(owner, {})
    parts["image_processor"] = type(parts["image_processor"]).from_dict(defaults | settings)

    offered = dict.fromkeys(TOKEN_COUNTS, tokens_per_tile) | {"patch_size": patch_size(config)}
    offered |= {name: getattr(config, name) for name in _SHARED_WITH_CONFIG if hasattr(config, name)}
    if getattr(getattr(config, "vision_config", None), "model_type", None) == "clip_vision_model":
        offered["num_additional_image_tokens"] = 1  # CLIP's class token.
    offered |= PROCESSOR_SETTINGS.get(owner, {})
    accepted = inspect.signature(kind.__init__).parameters
    processor = kind(**parts, **{name: value for name, value in offered.items() if name in accepted})
    if not getattr(processor, "image_token", None):
        raise ValueError("its processor has no placeholder for an image")
    processor.chat_template = _TEMPLATE.replace("IMAGE", PLACEHOLDERS.get(owner, str(processor.image_token)))
    processor.tokenizer.chat_template = processor.chat_template
    return processor


def patch_size(config: Any) -> int:
    """Return the side of the vision tower's patches, in pixels."""
    size = getattr(getattr(config, "vision_config", None) or config, "patch_size", 16)
    return int(size if isinstance(size, int) else size[0])


def _default_part(name: str, model_type: str) -> Any:
    """Return a processor's part, such as its `image_processor`, with the default settings."""
    names: Any = {
        "image_processor": image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
        "video_processor": VIDEO_PROCESSOR_MAPPING_NAMES,
    }.get(name, feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES)
    found = names.get(model_type)
    if isinstance(found, dict):  # It has a class for each library that can resize images.
        libraries = ("torchvision", "pil") if transformers.utils.is_torchvision_available() else ("pil", "torchvision")
        found = next(filter(None, map(found.get, libraries)), None)
    if not found:
        raise ValueError(f"transformers names no {name} for it")
    kind = getattr(transformers, found)
    return kind(draw_on_frames=False) if hasattr(kind, "draw_on_frames") else kind()  # Drawing needs a font file.


def _tokenizer_for(kind: type) -> PreTrainedTokenizerFast:
    """Return a tokenizer with a token for each character, and with the special tokens in the processor's source.

    The source either spells a token out, as in "<|image_pad|>", or reads it, as in `tokenizer.boi_token`.
    """
    source = re.sub(r'(?s)""".*?"""', "", inspect.getsource(inspect.getmodule(kind) or kind))
    names = set(re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b', source)) - _USUAL_TOKENS.keys()
    named = {name: f"<{name}>" for name in sorted(names) if not name.startswith("add_")}
    named |= {name: token for name, token in re.findall(r'self\.(\w+_token) = "(\S+)"\n', source) if name in named}
    spelt = re.findall(r'"(\]?<[^\s<>{}"]+>\[?|\[[A-Z_]+\]|\|[A-Z]+\|)"', source)
    special = [*_USUAL_TOKENS.values(), *named.values(), *spelt]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    symbols = dict.fromkeys([*special, *as_bytes.pre_tokenize_str(string.printable[:97])[0][0]])
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [], unk_token="<unk>"))
    backend.add_special_tokens(special)
    backend.pre_tokenizer = as_bytes
    backend.decoder = decoders.ByteLevel()
    inputs = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=named, model_input_names=inputs, **_USUAL_TOKENS
    )


def _image_settings(defaults: Settings, config: Any) -> Settings:
    """Return the changes to an image processor's default settings that make its images suit the tiny `config`."""
    vision = getattr(config, "vision_config", None) or config
    patch = patch_size(config)
    side = SIDE_IN_PATCHES * patch
    merge = getattr(vision, "spatial_merge_size", defaults.get("merge_size", 1))
    changes: Settings = dict.fromkeys(_TILE_COUNTS, 4) | {
        "patch_size": patch if isinstance(defaults.get("patch_size"), int) else {"height": patch, "width": patch},
        "merge_size": merge,
        "temporal_patch_size": getattr(vision, "temporal_patch_size", defaults.get("temporal_patch_size")),
        "crop_size": {"height": side, "width": side},
        "max_image_size": {"longest_edge": side} if isinstance(defaults.get("max_image_size"), dict) else 4 * side,
        "tile_size": side,
        "min_image_tokens": 4,
        "max_image_tokens": 24,
        "max_soft_tokens": 70,
    }
    size = defaults.get("size") or {}
    if "merge_size" in defaults and size.keys() == {"shortest_edge", "longest_edge"}:  # These are areas in pixels.
        changes["size"] = {"shortest_edge": 4 * (patch * merge) ** 2, "longest_edge": 24 * (patch * merge) ** 2}
    else:
        changes["size"] = {name: 2 * side if name == "longest_edge" else side for name in size}
    changes = {name: value for name, value in changes.items() if defaults.get(name) is not None}
    if hasattr(config, "image_grid_pinpoints"):
        changes["image_grid_pinpoints"] = config.image_grid_pinpoints
    return changes
