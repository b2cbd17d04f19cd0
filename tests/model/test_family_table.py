"""The manual's table of families is what probing finds in tiny models. After a change, paste what this prints."""

from launcher.model.probing import find_traits
from launcher.model.skeleton import build_skeleton, expert_modules
from tests.support import tiny
from tests.support.cases import ROOT

FAMILIES = {
    "Llama": "llama",
    "Qwen 2": "qwen",
    "Qwen 3": "qwen3",
    "Qwen MoE": "qwen-moe",
    "Qwen3-VL": "qwen3_vl",
    "Qwen3.5": "qwen3_5",
    "Mistral": "mistral",
    "Mixtral": "mixtral",
    "Mistral 3": "mistral3",
    "Gemma 2": "gemma2",
    "Gemma 3": "gemma3",
    "Gemma 4": "gemma4",
    "Gemma 4 E2B and E4B": "gemma4-small",
    "GPT-OSS": "gpt-oss",
    "DeepSeek V3": "deepseek",
    "DBRX": "dbrx",
    "AFMoE": "afmoe",
    "Nemotron-H": "nemotron_h",
    "Granite 4": "granite4",
    "Falcon-H1": "falcon_h1",
    "LFM2": "lfm2",
    "Kimi Linear": "kimi_linear",
    "Jamba": "jamba",
    "Mamba": "mamba",
    "Falcon": "falcon",
    "GPT-2": "gpt2",
    "StarCoder": "bigcode",
    "OPT": "opt",
    "Llama 4": "llama4",
    "BLOOM": "bloom",
    "Doge": "doge",
}


def row(family, architecture):
    config = tiny.tiny_config(architecture)
    traits = find_traits(config, False)
    sites = ["sliding window" if site.window else "attention" for site in traits.attention.values()]
    sites += [site.operation.title for site in traits.recurrent_sites]
    others = {"experts": expert_modules(build_skeleton(config, None, False)), "image-text": traits.towers}
    layers = [*(sorted(set(sites), key=str.lower) or ["its own attention"]), *(name for name in others if others[name])]
    batches = "one at a time" if traits.cannot_pad else "padded" if traits.cannot_pack else "packed"
    staging = "no" if traits.cannot_stage else "yes" if traits.flow.last_cut is None else "before the shared keys"
    return f"| {family} | {', '.join(layers)} | {batches} | {staging} | {'no' if traits.cannot_split else 'yes'} |"


def test_the_table_of_families_is_current():
    heading = ["| Family | Has | Documents | `pipeline` | Context parallelism |", "|---|---|---|---|---|"]
    table = "\n".join([*heading, *(row(*family) for family in FAMILIES.items())])
    is_current = f"\n\n{table}\n\n" in (ROOT / "docs" / "models.md").read_text()
    assert is_current, f"docs/models.md should have:\n{table}"
