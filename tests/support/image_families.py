"""The config, special tokens, chat template and processor settings of each tiny image-text model."""

import copy
from dataclasses import dataclass, field

from tests.support import tiny

VOCABULARY = 151  # Odd, so that no rank count divides it.


@dataclass(frozen=True)
class Family:
    model_type: str
    # The model's config. A value that is one of the special tokens stands for that token's id.
    config: dict
    # Each special token, by the tokenizer's attribute that holds it. The `eos_token` ends a turn.
    tokens: dict
    template: str
    processor_class: str
    image_processor: dict
    # The settings of the processor itself, and those of its parts for video and audio.
    processor: dict = field(default_factory=dict)
    video_processor: dict | None = None
    unnamed_tokens: tuple = ()
    adds_bos: bool = False
    needs_torchvision: bool = False
    # The tokens of a packed row. Every conversation of the test data fits in it.
    max_length: int = 128


def _content(image, text_filter=""):
    """Return Jinja that writes the content of the message `m`, which is a string or a list of parts."""
    return (
        "{% if m.content is string %}{{ m.content FILTER }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}{{ 'IMAGE' }}{% elif part.type == 'text' %}{{ part.text FILTER }}{% endif %}"
        "{% endfor %}{% endif %}"
    ).replace("IMAGE", image).replace("FILTER", text_filter)  # fmt: skip


def _chatml(image):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + _content(image) + "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _gemma_template(start, end, image):
    return (
        "{{ bos_token }}{% for m in messages %}" + start + "{{ 'model' if m.role == 'assistant' else m.role }}\n"
        f"{_content(image, '| trim')}{end}\n"
        "{% endfor %}{% if add_generation_prompt %}" + start + "model\n{% endif %}"
    )


# This template writes nothing for content that is a string. It puts no space between `User:` and an image.
_SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
    "{% if m.content[0].type != 'image' %} {% endif %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_MISTRAL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}" + _content("[IMG]") + "{{ eos_token }}"
    "{% else %}[INST]" + _content("[IMG]") + "[/INST]{% endif %}{% endfor %}"
)
# This template moves a turn's images before its text, and leaves the start token to the tokenizer.
_LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}: "
    "{% for part in m.content if part.type == 'image' %}<image>\n{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "{{ eos_token if m.role == 'assistant' else ' ' }}{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)

_TEXT = tiny.ARCHITECTURES["qwen"][1].copy()
del _TEXT["layer_types"]
_ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_NORMALISED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _config(architecture, text=None, vision=None, **outer):
    """Return the config of one of `tiny.ARCHITECTURES`, with changes to its two parts and to its own keys."""
    config = copy.deepcopy(tiny.ARCHITECTURES[architecture][1])
    config["text_config"] |= text or {}
    config["vision_config"] |= vision or {}
    return config | outer


def _qwen(model_type, config, processor_class="Qwen3VLProcessor", video_class="Qwen3VLVideoProcessor"):
    """An image costs a token for each 4 × 4 pixels, and is resized to between 4 and 24 tokens."""
    patches = {"patch_size": 2, "merge_size": 2, "temporal_patch_size": 2, **_NORMALISED}
    patches["size"] = {"shortest_edge": 4 * 16, "longest_edge": 24 * 16}
    ids = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
    ids |= {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
    return Family(
        model_type,
        config | ids,
        tokens={"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
        unnamed_tokens=("<|im_start|>", *ids.values()),
        template=_chatml("<|vision_start|><|image_pad|><|vision_end|>"),
        processor_class=processor_class,
        image_processor={"image_processor_type": "Qwen2VLImageProcessor", **patches},
        video_processor={"video_processor_type": video_class, **patches},
    )


def _gemma4(text, vision=None):
    """An image costs 60 to 70 tokens, because the processor accepts no budget below 70."""
    patches = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    vision = {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 160, **_ENCODER} | (vision or {})
    tokens = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    tokens |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    ids = {f"{name}_id": token for name, token in tokens.items()} | {"video_token_id": "<|video|>"}
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    return Family(
        "gemma4",
        _config("gemma4", text, vision, **ids),
        tokens={"bos_token": "<bos>", "eos_token": "<turn|>", "pad_token": "<pad>", **tokens},
        unnamed_tokens=("<|turn>", "<|video|>"),
        template=_gemma_template("<|turn>", "<turn|>", "<|image|>"),
        processor_class="Gemma4Processor",
        image_processor={"image_processor_type": "Gemma4ImageProcessor", **patches},
        video_processor={"video_processor_type": "Gemma4VideoProcessor", **patches},
        processor={
            "image_seq_length": 70,
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        },
        max_length=224,
    )


_DEEPSTACK = {"depth": 3, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
_QWEN2_5_VL = {
    "text_config": _TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "vision_config": {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 48}
    | {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]},
}
_PER_LAYER = tiny.ARCHITECTURES["gemma4-small"][1] | {"vocab_size_per_layer_input": VOCABULARY}
_PER_LAYER["rms_norm_eps"] = 0.01  # With the default, plain transformers differs from itself by 2e-5 after three steps.

FAMILIES = {
    "qwen3_vl": _qwen("qwen3_vl", _config("qwen3_vl", vision=_DEEPSTACK)),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", _config("qwen3_vl_moe", vision=_DEEPSTACK)),
    "qwen3_5": _qwen("qwen3_5", _config("qwen3_5", vision={"depth": 2, "num_position_embeddings": 16})),
    "qwen2_5_vl": _qwen("qwen2_5_vl", _QWEN2_5_VL, "Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor"),
    # Every image costs 16 tokens, and the sliding window is 7.
    "gemma3": Family(
        "gemma3",
        _config(
            "gemma3",
            vision=_ENCODER | {"image_size": 16, "patch_size": 2, "vision_use_head": False},
            mm_tokens_per_image=16,
            image_token_index="<image_soft_token>",
            boi_token_index="<start_of_image>",
            eoi_token_index="<end_of_image>",
        ),
        tokens={"bos_token": "<bos>", "eos_token": "<end_of_turn>", "pad_token": "<pad>"}
        | {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        unnamed_tokens=("<start_of_turn>",),
        adds_bos=True,
        template=_gemma_template("<start_of_turn>", "<end_of_turn>", "<start_of_image>"),
        processor_class="Gemma3Processor",
        image_processor={"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        processor={"image_seq_length": 16},
    ),
    "gemma4": _gemma4({"use_bidirectional_attention": "vision"}),
    "gemma4-small": _gemma4(_PER_LAYER, {"use_clipped_linears": True}),
    # An image costs a token for each 4 × 4 pixels, and one more for each row of tokens.
    "mistral3": Family(
        "mistral3",
        _config("mistral3", vision=_ENCODER | {"image_size": 20, "patch_size": 2}, image_token_index="[IMG]"),
        tokens={"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"},
        unnamed_tokens=("[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        adds_bos=True,
        template=_MISTRAL_TEMPLATE,
        processor_class="PixtralProcessor",
        image_processor={
            "image_processor_type": "PixtralImageProcessor",
            "size": {"longest_edge": 20},
            "patch_size": 2,
        },
        processor={"patch_size": 2, "spatial_merge_size": 2},
        needs_torchvision=True,
    ),
    # An image is cut into two or four tiles, which a small copy of the whole image follows. Each costs 4 tokens.
    "smolvlm": Family(
        "idefics3",
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _ENCODER | {"image_size": 8, "patch_size": 2},
            "scale_factor": 2,
            "image_token_id": "<image>",
            "pad_token_id": "<|im_end|>",
        },
        tokens={"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"},
        unnamed_tokens=(
            *("<fake_token_around_image>", "<image>", "<global-img>"),
            *(f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)),
        ),
        template=_SMOLVLM_TEMPLATE,
        processor_class="Idefics3Processor",
        image_processor={"image_processor_type": "Idefics3ImageProcessor", **_NORMALISED}
        | {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}},
        processor={"image_seq_len": 4},
    ),
    # Every image costs 16 tokens.
    "llava": Family(
        "llava",
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _ENCODER | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 4},
            "image_seq_length": 16,
            "image_token_index": "<image>",
        },
        tokens={"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "image_token": "<image>"},
        adds_bos=True,
        template=_LLAVA_TEMPLATE,
        processor_class="LlavaProcessor",
        image_processor={"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}}
        | {"crop_size": {"height": 16, "width": 16}},
        processor={"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
    ),
    # An image is cut into at most four tiles, which a small copy of the whole image follows. Each costs 4 tokens.
    "internvl": Family(
        "internvl",
        {
            "text_config": _TEXT | {"model_type": "qwen2"},
            "vision_config": _ENCODER | {"image_size": [8, 8], "patch_size": [2, 2]},
            "image_seq_length": 4,
            "image_token_id": "<IMG_CONTEXT>",
        },
        tokens={"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "video_token": "<video>"}
        | {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"},
        unnamed_tokens=("<|im_start|>",),
        template=_chatml("<IMG_CONTEXT>\\n"),
        processor_class="InternVLProcessor",
        image_processor={"image_processor_type": "GotOcr2ImageProcessor", "size": {"height": 8, "width": 8}}
        | {"max_patches": 4},
        video_processor={"video_processor_type": "InternVLVideoProcessor", "size": {"height": 8, "width": 8}},
        processor={"image_seq_length": 4},
    ),
}
