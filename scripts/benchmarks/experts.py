"""Spread experts beside plain FSDP, and LoRA on experts beside TRL with PEFT's `target_parameters`."""

from safetensors.torch import load_file, save_file

from scripts.benchmarks.against_trl import NO_RECOMPUTATION, Work, alternate, step_times
from scripts.benchmarks.harness import Bench, mebibytes

# Qwen3-30B-A3B at a quarter of its widths, with a twelfth of its layers and vocabulary, and all its experts.
_SHAPE = {"hidden_size": 512, "moe_intermediate_size": 192, "num_experts": 128, "num_experts_per_tok": 8}
_SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128, "num_hidden_layers": 4}
_VOCABULARY, _TOKENS = 12664, 1024
_TARGETS = {
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}


def memory_traffic_and_speed(bench: Bench) -> None:
    shape = _SHAPE | ({"num_experts": 16, "num_hidden_layers": 1} if bench.is_tiny else {})
    model = bench.model("qwen3_moe", **shape, vocab_size=_VOCABULARY, norm_topk_prob=True)
    work = Work(model, bench.data([_TOKENS] * 2, _VOCABULARY), 2, _TOKENS)
    common = ["method.experts=true", "train.micro_batch_size=1"]
    jobs = [
        work.ours(*common, "strategy=fsdp", "train.recompute=full", f"strategy.expert_parallel={degree}", steps=2)
        for degree in (2, 1)
    ]
    for what, measure in (("peak memory", "peak_of_tensors"), ("bytes sent in a step", "bytes_sent")):
        spread, plain = (max(rank[-1] for rank in result["measured"]) for result in bench.run(2, measure, *jobs))
        bench.judge(f"{what}, over plain fsdp's", spread / plain, mebibytes(spread, plain), at_most=1)
    # TRL's faster setting: a whole copy on each rank, and nothing recomputed.
    theirs = work.theirs(NO_RECOMPUTATION | {"per_device_train_batch_size": 1, "router_aux_loss_coef": 0.0}) | {
        "targets": _TARGETS
    }
    layouts = {"with spread experts": ["strategy=fsdp", "strategy.expert_parallel=2"], "as planned": []}
    for name, layout in bench.some(layouts.items()):
        ours, peer = alternate(bench, work.ours(*common, *layout), [theirs])
        bench.judge(f"speed over TRL's, {name}", peer / ours, step_times(ours, peer), at_least=1.5)


def lopsided_routing(bench: Bench) -> None:
    """Every token chooses the same experts, which one rank has. It must still stay within the plan."""
    shape = _SHAPE | {"hidden_size": 256, "moe_intermediate_size": 96, "num_experts": 32, "num_hidden_layers": 2}
    model = bench.model("qwen3_moe", **shape, vocab_size=1000)
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 10
    for router in (tensor for key, tensor in weights.items() if key.endswith(".mlp.gate.weight")):
        router[:8, 0] = 1
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    ranks = min(4, bench.most_ranks)
    common = [f"model.name={model}", f"data.path={bench.data([_TOKENS] * ranks, 1000)}", f"data.max_length={_TOKENS}"]
    common += ["strategy=fsdp", f"strategy.expert_parallel={ranks}", f"train.batch_size={ranks}", "train.steps=2"]
    settings = bench.some([["method=full", "train.recompute=none"], ["method.experts=true", "train.recompute=full"]])
    results = bench.run(ranks, "peak_of_tensors", *(common + setting for setting in settings))
    for setting, result in zip(settings, results, strict=True):
        if any(rank["routed_tokens"] for rank in result["audit"]["ranks"][1:]):
            raise SystemExit("The routers did not send every token to the first rank.")
        planned, peak = result["plan"]["devices"][0]["peak_bytes"], max(peak for (peak,) in result["measured"])
        bench.judge(f"peak over the plan's, {' '.join(setting)}", peak / planned, mebibytes(peak, planned), at_most=1)
