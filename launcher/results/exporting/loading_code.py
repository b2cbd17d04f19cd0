"""Generating the model card's Python snippet, which loads the trained model using only transformers and PEFT."""

import json
import re
from pathlib import Path

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from launcher.model.adapters.peft_limits import peft_can_only_merge
from launcher.model.skeleton import auto_class_of
from launcher.model.spec import ModelSpec
from launcher.model.towers import is_within

_ROUNDING_EXPERTS = """\
# transformers leaves fused experts unquantized, so give them the 4-bit values that the adapter was trained beside.
for name, weight in base.named_parameters():
    if re.fullmatch({pattern}, name):
        weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True))"""

_FINDING_THE_BASE = """\
# The base is another run's model/, which moves aside if that run goes on.
records = Path(adapter.base_model_name_or_path).parent.glob("model*/shardfit.json")
record = next(file for file in records if json.loads(file.read_bytes()).items() >= {made_by}.items())"""

# Python source that follows `loading_code`, and asks the model about an image.
IMAGE_CALL = """\
from PIL import Image, ImageOps
from transformers import AutoProcessor

processor = AutoProcessor.from_pretrained(folder)
# As in training, turn the image upright and put any transparency on white.
image = ImageOps.exif_transpose(Image.open("path/to/image.png")).convert("RGBA")
image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
content = [{"type": "image", "image": image}, {"type": "text", "text": "What is in this image?"}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
).to(model.device, model.dtype)
output = model.generate(**inputs, max_new_tokens=64, do_sample=False)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


def can_be_loaded(spec: ModelSpec) -> bool:
    """Return whether plain transformers can load the base model in the form that it had during training.

    It cannot if QLoRA was applied to a base model that is published already quantized, for example in FP8. shardfit
    converts such a model to 4 bits for training, but transformers cannot do that conversion.
    """
    return not (spec.adapter and spec.quantizes_its_base and spec.storage)


def loading_code(spec: ModelSpec, dtype: torch.dtype) -> str:
    """Return Python source that loads the trained model as `model`, and any tokenizer that it has as `tokenizer`."""
    loader = auto_class_of(spec.config()).__name__
    trust = ", trust_remote_code=True" if spec.source.trust_remote_code else ""
    lines = ['folder = "path/to/this/folder"']
    names = {loader}  # The names to import from transformers.
    imports = []
    if spec.source.has_tokenizer():
        names.add("AutoTokenizer")
        lines.append(f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})")
    if not spec.adapter:
        lines.append(f'model = {loader}.from_pretrained(folder, dtype="auto"{trust})')
        return "\n".join([f"from transformers import {', '.join(sorted(names))}", "", *lines])

    lines.append("adapter = PeftConfig.from_pretrained(folder)")
    arguments = ["adapter.base_model_name_or_path", "revision=adapter.revision", f"dtype={dtype}"]
    if made_by := _run_and_step_of_base(spec):
        imports += ["import json", "from pathlib import Path"]
        lines.append(_FINDING_THE_BASE.format(made_by=json.dumps(made_by)))
        arguments[0] = "record.parent"
    if trust:
        arguments.append("trust_remote_code=True")
    if spec.changes_config():
        names.add("AutoConfig")
        arguments.append(f'config=AutoConfig.from_pretrained(folder, subfolder="base_config"{trust})')
    if spec.quantizes_its_base:
        names.add("BitsAndBytesConfig")
        lines.append(_call("nf4 = BitsAndBytesConfig", _quantization_arguments(spec, dtype)))
        arguments.append("quantization_config=nf4")
    lines.append(_call(f"base = {loader}.from_pretrained", arguments))
    if spec.quantizes_its_base and spec.quantization and spec.quantization.experts:
        imports += ["import re", "from bitsandbytes.functional import dequantize_4bit, quantize_4bit"]
        pattern = "|".join(sorted(set(map(_for_any_layer, spec.quantization.experts))))
        lines.append(_ROUNDING_EXPERTS.format(pattern=json.dumps(pattern)))
    if spec.grown_vocabulary:
        lines.append(f"base.resize_token_embeddings({spec.grown_vocabulary}, mean_resizing=False)")
    merging = ".merge_and_unload()" if peft_can_only_merge(spec.meta_model(), spec.adapter) else ""
    lines.append(f"model = PeftModel.from_pretrained(base, folder){merging}")
    lines.append("base.generation_config = GenerationConfig.from_pretrained(folder)")
    imports += ["import torch", "from peft import PeftConfig, PeftModel"]
    imports += [f"from transformers import {', '.join(sorted({*names, 'GenerationConfig'}))}"]
    return "\n".join([*sorted(imports, key=lambda line: line.startswith("from")), "", *lines])


def _run_and_step_of_base(spec: ModelSpec) -> dict[str, str | int] | None:
    """If the base model is the model/ folder of an earlier run, return that run's id and the step the model is from."""
    base = spec.source.repository
    folder = Path(base.name)
    if not base.is_local or folder.name != "model" or not (folder.parent / "run.json").is_file():
        return None
    record = base.record()
    return {"run": record.run, "step": record.step} if record and record.run and record.step else None


def _for_any_layer(name: str) -> str:
    """Turn a module's name into a regular expression that matches the same module in every layer."""
    return re.sub(r"\.\d+\.", ".[0-9]+.", name)


def _call(function: str, arguments: list[str]) -> str:
    return "\n".join([f"{function}(", *(f"    {argument}," for argument in arguments), ")"])


def _quantization_arguments(spec: ModelSpec, dtype: torch.dtype) -> list[str]:
    """Return the arguments, as source code, of a `BitsAndBytesConfig` that quantizes the same modules as training."""
    assert spec.quantization
    linears = [name for name, module in spec.meta_model().named_modules() if isinstance(module, nn.Linear | Conv1D)]
    quantized = set(spec.quantization.linears)
    kept = [name for name in linears if name not in quantized and not is_within(name, spec.traits.towers)]
    # transformers treats each entry of `llm_int8_skip_modules` as a regular expression, matched from the start of a
    # module's name. So if a module, such as `mlp.gate`, is unquantized in every layer, one pattern covers all layers.
    # If it is quantized in some layers, each of its unquantized instances is listed by its full name.
    of_quantized = set(map(_for_any_layer, quantized))
    patterns = {_for_any_layer(name) if _for_any_layer(name) not in of_quantized else name for name in kept}
    skipped = sorted([*spec.traits.towers, *(name if name == "lm_head" else f"{name}$" for name in patterns)])
    return [
        "load_in_4bit=True",
        'bnb_4bit_quant_type="nf4"',
        "bnb_4bit_use_double_quant=True",
        f"bnb_4bit_compute_dtype={dtype}",
        f"llm_int8_skip_modules={json.dumps(skipped)}",
    ]
