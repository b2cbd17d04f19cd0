"""Tiny checkpoints in FP8 and MXFP4 as published, each with its dequantized twin. Nothing here uses shardfit."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

TWIN = "dequantized"
# It divides none of the tiny models' sizes but 32, as 128 does not divide DeepSeek's 576.
BLOCK = (32, 20)
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_PROJECTION = re.compile(r"layers\.\d+\..*(_proj\w*|_with_mqa|\.w[123])(\.weight)?$")


def store_quantized(folder, kind, block=BLOCK, keeps=r"layers\.1\.self_attn\.o_proj|in_proj_[ab]|visual"):
    """Rewrite a saved model as `fp8`, `fp8-per-tensor` or `mxfp4`. The config does not say that it `keeps` some."""
    twin = shutil.copytree(folder, folder / TWIN)
    plain, stored = load_file(folder / "model.safetensors"), {}
    for key, weight in dict(plain).items():
        if kind == "mxfp4" and re.search(r"experts\.\w+_proj$", key):
            stored[f"{key}_blocks"], stored[f"{key}_scales"], plain[key] = _in_mxfp4(weight)
        elif kind != "mxfp4" and weight.ndim > 1 and _PROJECTION.search(key) and not re.search(keeps, key):
            stored[key], scales, plain[key] = _in_fp8(weight, block if kind == "fp8" else weight.shape[-2:])
            stored[f"{key}_scale_inv"] = scales if kind == "fp8" else scales.squeeze()
            if kind != "fp8":
                stored[key.replace(".weight", ".activation_scale")] = torch.ones(())
        else:
            stored[key] = weight
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block if kind == "fp8" else None}
    if kind == "mxfp4":
        settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def _in_fp8(weight, block):
    values, exact, scales = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight), []
    for top in range(0, weight.shape[-2], block[0]):
        scales.append([])
        for left in range(0, weight.shape[-1], block[1]):
            part = ..., slice(top, top + block[0]), slice(left, left + block[1])
            scale = weight[part].abs().amax((-2, -1), keepdim=True) / 448
            values[part] = (weight[part] / scale).to(values.dtype)
            exact[part] = values[part].float() * scale
            scales[-1].append(scale)
    return values, torch.cat([torch.cat(row, -1) for row in scales], -2), exact


def _in_mxfp4(weight):
    blocks = weight.mT.unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = ((blocks / exponents.exp2())[..., None] - _E2M1).abs().argmin(-1)
    exact = (_E2M1[codes] * exponents.exp2()).flatten(-2).mT.contiguous()
    packed = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8).contiguous()
    return packed, (exponents[..., 0] + 127).to(torch.uint8).contiguous(), exact
