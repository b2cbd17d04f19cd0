"""What is right: plain transformers in one process, a document at a time. Nothing here uses shardfit."""

import copy
import inspect
import itertools
import re
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import peft
import peft.utils.integrations
import torch
from bitsandbytes.functional import dequantize_blockwise
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from torch.nn.utils import parametrize
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
)

from tests.support.quantized import TWIN


def taking_targets_as_named():
    """Before 0.22, PEFT would take a mixture's dense and shared projections for its fused experts."""
    is_old = tuple(map(int, peft.__version__.split(".")[:2])) < (0, 22)
    return patch("peft.utils.transformers_weight_conversion._convert_peft_config_moe") if is_old else nullcontext()


def auto_class(config):
    """What loads the class that was published."""
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def layer_linears(model):
    is_linear = {
        name: type(module).__name__ in ("Linear", "FalconLinear", "Linear4bit", "Conv1D")
        for name, module in model.named_modules()
    }
    names = [name for name in is_linear if is_linear[name] and re.search(r"\.\d+\.(?!.*(router|expert_gate))", name)]
    return [name for name in names if "language_model" in name or "text_model" in name] or names


def nf4(model_folder, **changes):
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(model_folder)
        model = auto_class(config).from_config(config)
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | changes
    # Mamba reads that weight without calling its module.
    skipped = sorted(
        set(linears) - {name for name in layer_linears(model) if not name.endswith(("mixer.dt_proj", "mamba.dt_proj"))}
    )
    return BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skipped, **settings)


def dequantized(model_folder):
    """The twin of a model that is stored in FP8 or MXFP4."""
    return twin if (twin := Path(model_folder) / TWIN).is_dir() else model_folder


def load(model_folder, adapter_folder=None, in_4_bits=False, **options):
    model_folder = dequantized(model_folder)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"} | options
    if in_4_bits:
        options |= {
            "quantization_config": nf4(model_folder, bnb_4bit_compute_dtype=options["dtype"]),
            "device_map": "cpu",
        }
    model = auto_class(AutoConfig.from_pretrained(model_folder)).from_pretrained(model_folder, **options)
    if hasattr(AutoConfig.from_pretrained(model_folder), "quantization_config"):
        # transformers leaves the other weights of a model that is stored quantized in their stored type.
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.data = parameter.data.to(options["dtype"])
    if in_4_bits:
        for name, parameter in list(model.named_parameters()):
            if ".experts." in name and parameter.ndim > 1 and "bias" not in name:
                owner, _, attribute = name.rpartition(".")
                replace_parameter_4bit(model.get_submodule(owner), attribute, compress_statistics=True)
    dequantize_plainly(model, options["dtype"])
    _scan_without_kernels(model)
    if adapter_folder and peft.PeftConfig.from_pretrained(adapter_folder).target_parameters:
        _keep_experts_dequantized(model)
    if adapter_folder:
        with taking_targets_as_named():
            model = peft.PeftModel.from_pretrained(model, adapter_folder, is_trainable=True)
        let_peft_run_dbrx(model)
    return model.train()


def plain_dequantized(packed, state):
    """bitsandbytes' CPU kernel gives some rows their neighbours' scales, and a GPU's would then seem to be wrong."""
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    codes = torch.stack([packed.data.flatten() >> 4, packed.data.flatten() & 15], 1).flatten().long()
    values = state.code[codes[: state.shape.numel()]]
    return (values * scales.repeat_interleave(state.blocksize)[: len(values)]).view(state.shape)


def bitsandbytes_mended():
    """For code that is not ours, and calls bitsandbytes' CPU kernel."""
    return patch("bitsandbytes.functional.dequantize_4bit", lambda *both: plain_dequantized(*both).to(both[1].dtype))


def _dequantized_for_peft(weight, state=None):
    return plain_dequantized(weight, weight.quant_state).to(weight.quant_state.dtype)


def dequantize_plainly(model, dtype):
    def product(linear, inputs):
        weight = plain_dequantized(linear.weight, linear.weight.quant_state).to(dtype)
        return torch.nn.functional.linear(inputs.to(dtype), weight, linear.bias)

    def expert_weight(parametrization, packed):
        return plain_dequantized(packed, parametrization.quant_state).to(dtype)

    for module in model.modules():
        if hasattr(module, "base_layer"):  # PEFT's wrapper has the same name.
            continue
        if forward := {"Linear4bit": product, "Bnb4bitParametrization": expert_weight}.get(type(module).__name__):
            module.forward = partial(forward, module)


# DoRA takes the norms of a 4-bit weight's rows through this function, and not through the module.
peft.utils.integrations.dequantize_bnb_weight = _dequantized_for_peft


def _scan_without_kernels(model):
    """Older transformers, such as 5.17, hands even CPU tensors to flash-linear-attention once that is installed."""
    for module in model.modules():
        source = sys.modules[type(module).__module__]
        names = filter(re.compile(r"(torch_)?(chunk|recurrent)_\w*delta_\w+").fullmatch, vars(source))
        if hasattr(module, "conv1d") and (plain := {name: inspect.unwrap(vars(source)[name]) for name in names}):
            module.forward = partial(patch.multiple(source, **plain)(type(module).forward), module)


def let_peft_run_dbrx(model):
    for module in model.modules():
        if type(module).__name__ == "DbrxExperts" and hasattr(module.mlp, "parameter_name"):
            module.forward = partial(_with_pefts_updates, module)


def _with_pefts_updates(experts, *args):
    """DBRX reads its experts' matrices past PEFT's wrappers, which can then merge its adapter but not run it."""
    wrapper, stock, weights = experts.mlp, copy.copy(experts), {}
    while hasattr(wrapper, "parameter_name"):
        weights[f"mlp.{wrapper.parameter_name}"] = wrapper.get_param() + wrapper.get_delta_weight("default")
        wrapper = wrapper.base_layer
    stock._modules = {"mlp": wrapper}
    del stock.forward
    return torch.func.functional_call(stock, weights, args)


def _keep_experts_dequantized(model):
    """PEFT cannot adapt 4-bit experts, and can adapt their values."""
    for module in filter(parametrize.is_parametrized, list(model.modules())):
        for name in list(module.parametrizations):
            values = getattr(module, name)
            parametrize.remove_parametrizations(module, name, leave_parametrized=False)
            setattr(module, name, torch.nn.Parameter(values, requires_grad=False))


def count_targets(documents):
    return sum(label != -100 for document in documents for label in document["labels"][1:])


def logits_of(model, ids, image_inputs=None):
    """Return one document's logits, [tokens, vocabulary]. `image_inputs` has the processor's other outputs."""
    inputs = {
        name: value.to(model.dtype) if value.is_floating_point() else value
        for name, value in (image_inputs or {}).items()
    }
    return model(input_ids=torch.tensor([ids]), use_cache=False, **inputs).logits[0]


def mean_loss(model, documents):
    total = 0
    for document in documents:
        logits = logits_of(model, document["input_ids"], document.get("image_inputs"))[:-1]
        total += torch.nn.functional.cross_entropy(
            logits.float(), torch.tensor(document["labels"][1:]), reduction="sum"
        )
    return total / count_targets(documents)


def batches(documents, batch_size, pack_to=None):
    """The documents of each step, in file order, epoch after epoch."""
    rows = []
    for document in documents:
        if rows and pack_to and sum(len(one["input_ids"]) for one in [*rows[-1], document]) <= pack_to:
            rows[-1].append(document)
        else:
            rows.append([document])
    steps = [list(itertools.chain(*rows[start : start + batch_size])) for start in range(0, len(rows), batch_size)]
    return itertools.cycle(steps)


def train(model, steps, optimizer, clip=None, mean_loss=mean_loss):
    """Returns a line of metrics per step."""
    lines = []
    for documents in steps:
        loss = mean_loss(model, documents)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        tokens = sum(len(document["input_ids"]) for document in documents)
        lines.append(
            {"loss": loss.item(), "grad_norm": norm.item(), "tokens": tokens, "targets": count_targets(documents)}
        )
    return lines


def train_in_16_bits(model, start, steps, learning_rate, mean_loss=mean_loss):
    """SGD on fp32 copies of the weights in `start`, with the gradients of a model that is loaded in 16 bits."""
    weights, scale = {name: value.clone() for name, value in start.items()}, 1024  # Or fp16's would underflow.
    for documents in steps:
        for name, value in weights.items():
            model.get_parameter(name).data.copy_(value)
        (mean_loss(model, documents) * scale).backward()
        for name, value in weights.items():
            if (gradient := model.get_parameter(name).grad) is not None:
                value -= learning_rate / scale * gradient.float()
        model.zero_grad()
    return weights


def trainable(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters() if parameter.requires_grad}


def parameters_on_stage(model, device_map, stage):
    """With no map, the whole model. The head runs on the last stage, wherever the map lists it."""
    held = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        name = name.removeprefix("base_model.model.")
        if device_map and name.startswith("lm_head"):
            place = max(device_map.values())
        else:
            (place,) = (
                [device for key, device in device_map.items() if name.startswith(f"{key}.")] if device_map else [0]
            )
        if place == stage:
            held[id(parameter)] = parameter
    return list(held.values())


def greedy(model, folder, prompt, count=12):
    tokenizer, turns = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    tokens = model.eval().generate(**inputs, do_sample=False, max_new_tokens=count)[0, inputs["input_ids"].shape[1] :]
    return tokens.tolist(), tokenizer.decode(tokens, skip_special_tokens=True)
