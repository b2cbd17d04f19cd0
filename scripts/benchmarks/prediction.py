"""How close is the planned peak to the measured one, and how quickly is it planned?"""

import itertools
from pathlib import Path
from statistics import mean

from scripts.benchmarks import image_jobs, rewards
from scripts.benchmarks.context import HYBRIDS
from scripts.benchmarks.harness import Bench, CannotRun, mebibytes
from tests.support.quantized import store_quantized

VOCABULARY = 6000
_BODY = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 8}
_GROUPED = {**_BODY, "num_key_value_heads": 2, "head_dim": 32}
_GPT = {"n_embd": 256, "n_layer": 4, "n_head": 8, "n_positions": 2048, "attn_pdrop": 0.0}
ARCHITECTURES = {
    "llama": _GROUPED,
    "qwen3": {**_GROUPED, "tie_word_embeddings": True},
    "gpt_bigcode": _GPT,
    "gemma2": {**_GROUPED, "sliding_window": 512},
    "phi3": {**_BODY, "num_key_value_heads": 4},
    "mixtral": {**_GROUPED, "intermediate_size": 256, "num_local_experts": 4, "sliding_window": 300},
    "gpt_neox": _BODY,
}
STRATEGIES = ("ddp", "pipeline", "fsdp", "zero3", "ring", "ulysses")
METHODS = ("full", "lora", "qlora")
LENGTHS = (128, 1024, 384, 768, 256)
# Ranks, architecture, row length and overrides, which are keys of `train` unless `_SECTIONS` says otherwise.
_FURTHER = """
1 llama 2048 strategy=ddp method=lora recompute=full batch_size=1
1 qwen3 256 strategy=fsdp method=full batch_size=2 micro_batch_size=2
1 phi3 512 strategy=ddp method=full name=sgd batch_size=1
3 llama 1536 strategy=ring method=lora recompute=full batch_size=1
3 gpt_neox 256 strategy=pipeline method=full batch_size=6
3 qwen3 256 strategy=fsdp method=full name=lion batch_size=3
2 llama 128 strategy=ddp method=full precision=bf16 batch_size=2
2 qwen3 128 strategy=fsdp method=full precision=bf16 batch_size=2
2 llama 256 strategy=ring method=qlora precision=bf16 batch_size=1
1 llama 2048 strategy=ddp method=lora recompute=full keep_attention=false batch_size=1
1 llama 2048 strategy=ddp method=qlora recompute=full tile=true batch_size=1
1 gpt_neox 1024 strategy=ddp method=full recompute=none tile=true batch_size=1
2 qwen3 2048 strategy=ring method=full recompute=full tile=true batch_size=1
2 gemma2 1024 strategy=pipeline method=lora recompute=full tile=true batch_size=2
2 phi3 2048 strategy=ulysses method=lora recompute=full tile=true batch_size=1
1 gemma2 4096 strategy=ddp method=lora recompute=full tile=true batch_size=1
2 mixtral 2048 strategy=ring method=lora recompute=full tile=true batch_size=1
1 llama 2048 strategy=fsdp method=lora recompute=full pair_layers=true keep_attention=false batch_size=1
2 qwen3 2048 strategy=ring method=lora recompute=full pair_layers=true tile=true keep_attention=false batch_size=1
2 gpt_neox 1024 strategy=pipeline method=qlora recompute=full pair_layers=true batch_size=2
1 llama 2048 strategy=ddp method=qlora offload=activations tile=true keep_attention=false batch_size=1
2 qwen3 2048 strategy=ring method=lora offload=activations tile=true batch_size=1
2 phi3 1024 strategy=pipeline method=lora offload=activations batch_size=4
1 llama 2048 strategy=fsdp method=full offload=all tile=true keep_attention=false batch_size=1
2 llama 2048 strategy=ring method=full offload=all tile=true keep_attention=false batch_size=1
2 qwen3 256 strategy=fsdp method=full offload=optimizer batch_size=2
2 llama 256 strategy=fsdp method=full keep_gathered=all batch_size=6
2 qwen3 512 strategy=ring method=lora keep_gathered=weights batch_size=3
2 qwen3 128 strategy=fsdp method=full keep_gathered=all precision=bf16 batch_size=4
2 llama 128 strategy=ddp method=full precision=bf16-pure batch_size=2
2 qwen3 128 strategy=fsdp method=full precision=bf16-pure batch_size=2
2 llama 128 strategy=zero3 method=full precision=bf16-pure batch_size=2
4 llama 64 strategy=fsdp method=full precision=bf16-pure shard=2 batch_size=4
"""
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_QWEN_3_5 = _GROUPED | HYBRIDS["qwen3_5_text"]
_FAMILIES = {
    "granitemoehybrid": _BODY | HYBRIDS["granitemoehybrid"],
    "nemotron_h": {**_GROUPED, "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention"]}
    | {"mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 32},
    "lfm2": {**_GROUPED, "layer_types": ["conv", "conv", "full_attention", "conv"]},
    "qwen3_moe": {**_GROUPED, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    "gpt_oss": {**_GROUPED, "intermediate_size": 256, "num_local_experts": 8, "num_experts_per_tok": 2},
    "bloom": {"hidden_size": 256, "n_layer": 4, "n_head": 8},
}
_FOR_FAMILIES = """
1 qwen3_5 2048 strategy=ddp method=lora recompute=full batch_size=1
1 granitemoehybrid 1024 strategy=ddp method=lora recompute=none batch_size=1
1 gpt_oss 256 strategy=ddp method=lora recompute=full batch_size=1
1 qwen3_moe 256 strategy=ddp method=lora recompute=none batch_size=1
1 bloom 256 strategy=ddp method=lora recompute=none batch_size=4 micro_batch_size=4
2 qwen3_5 2048 strategy=ring method=lora recompute=none batch_size=1
2 qwen3_5 4096 strategy=ulysses method=qlora recompute=full tile=true batch_size=1
2 qwen3_5 512 strategy=fsdp method=full recompute=none batch_size=2
2 granitemoehybrid 4096 strategy=ring method=lora recompute=full batch_size=1
2 granitemoehybrid 512 strategy=pipeline method=full recompute=full batch_size=4
2 nemotron_h 2048 strategy=ulysses method=full recompute=none batch_size=1
2 nemotron_h 1024 strategy=zero3 method=lora recompute=full batch_size=2
2 lfm2 2048 strategy=ring method=lora recompute=full batch_size=1
2 lfm2 768 strategy=pipeline method=qlora recompute=none batch_size=2
2 gpt_oss 1024 strategy=ring method=lora recompute=full batch_size=1
2 gpt_oss 256 strategy=fsdp method=full recompute=none batch_size=2
2 qwen3_moe 512 strategy=fsdp method=lora recompute=full batch_size=2
2 qwen3_moe 256 strategy=pipeline method=qlora recompute=none batch_size=2
2 bloom 256 strategy=fsdp method=full recompute=full batch_size=6 micro_batch_size=3
3 qwen3_5 3072 strategy=ring method=lora recompute=full batch_size=1
"""
_FOR_DORA = """
1 llama 2048 strategy=ddp method=lora dora=true recompute=none batch_size=1
1 llama 64 strategy=ddp method=qlora dora=true recompute=full batch_size=1
2 qwen3 1024 strategy=fsdp method=lora dora=true recompute=full batch_size=2
2 llama 2048 strategy=ring method=qlora dora=true recompute=full tile=true batch_size=1
2 gemma2 512 strategy=zero3 method=lora dora=true recompute=none batch_size=2
2 llama 512 strategy=pipeline method=lora dora=true recompute=none precision=bf16 batch_size=4
"""
_FOR_OBJECTIVES = """
1 llama 2048 objective=dpo strategy=ddp method=lora recompute=full batch_size=1
1 qwen3 512 objective=simpo strategy=ddp method=full recompute=none batch_size=2 micro_batch_size=2
1 gemma2 2048 objective=orpo strategy=ddp method=qlora recompute=full tile=true batch_size=1
1 llama 256 objective=dpo strategy=ddp method=lora recompute=full batch_size=6 micro_batch_size=6
2 llama 512 objective=dpo strategy=fsdp method=full recompute=none batch_size=2
2 qwen3 1024 objective=orpo strategy=zero3 method=lora recompute=full batch_size=2
2 gemma2 768 objective=simpo strategy=pipeline method=lora recompute=none batch_size=4
2 llama 2048 objective=dpo strategy=ring method=lora recompute=full tile=true keep_attention=false batch_size=1
2 qwen3 1024 objective=simpo strategy=ring method=full recompute=full batch_size=1
2 llama 1024 objective=orpo strategy=ulysses method=qlora recompute=full batch_size=1
2 lfm2 1024 objective=dpo strategy=ring method=lora recompute=full batch_size=1
2 bloom 256 objective=dpo strategy=fsdp method=lora recompute=full batch_size=2
1 llama 2048 objective=kto strategy=ddp method=lora recompute=full tile=true batch_size=2
2 llama 512 objective=kto strategy=fsdp method=full recompute=none batch_size=2
2 qwen3 1024 objective=kto strategy=zero3 method=lora recompute=full batch_size=2
2 gemma2 768 objective=kto strategy=pipeline method=lora recompute=none batch_size=4
2 lfm2 1024 objective=kto strategy=ring method=qlora recompute=full batch_size=1
1 llama 2048 objective=distill strategy=ddp method=lora recompute=full tile=true batch_size=1
2 qwen3 512 objective=distill divergence=reverse strategy=fsdp method=full recompute=none batch_size=2
2 llama 1024 objective=distill sft_weight=0.5 strategy=zero3 method=lora recompute=full batch_size=2
2 gemma2 768 objective=distill temperature=2 strategy=pipeline method=lora recompute=full batch_size=4
2 lfm2 1024 objective=distill strategy=ring method=qlora recompute=full batch_size=1
3 llama 1536 objective=dpo strategy=ring method=lora recompute=none batch_size=1
"""
_TEACHER = {**_GROUPED, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 3}
_FOR_TEACHERS = """
1 llama 1024 objective=distill teacher_strategy=ddp batch_size=1
2 llama 512 objective=distill teacher_strategy=fsdp batch_size=2
2 llama 768 objective=distill teacher_strategy=pipeline batch_size=2
2 llama 2048 objective=distill teacher_strategy=ring batch_size=1
2 llama 1536 objective=distill teacher_strategy=ulysses batch_size=1
"""
# Half of the length is the prompt, and half is the reply.
_FOR_REWARDS = """
1 llama 256 objective=grpo group_size=4 strategy=ddp method=lora recompute=none batch_size=1
2 qwen3 256 objective=grpo group_size=2 strategy=fsdp method=full recompute=none batch_size=2
2 llama 256 objective=grpo group_size=2 strategy=ring method=lora recompute=full batch_size=1
2 gemma2 192 objective=grpo group_size=2 strategy=pipeline method=lora recompute=none batch_size=2
2 qwen3 192 objective=grpo group_size=2 strategy=zero3 method=lora recompute=full batch_size=2
2 lfm2 256 objective=grpo group_size=2 strategy=ulysses method=lora recompute=none batch_size=1
"""
_FOR_EXPERTS = """
1 qwen3_moe 1024 strategy=ddp method=lora experts=true recompute=none batch_size=1
1 qwen3_moe 512 strategy=ddp method=qlora experts=true recompute=full batch_size=1
2 qwen3_moe 512 strategy=fsdp expert_parallel=2 method=full recompute=none batch_size=2
2 qwen3_moe 1024 strategy=fsdp expert_parallel=2 method=lora experts=true recompute=full batch_size=2
2 qwen3_moe 512 strategy=fsdp expert_parallel=1 method=lora experts=true recompute=full batch_size=2
2 qwen3_moe 2048 strategy=ring expert_parallel=2 method=qlora experts=true recompute=full tile=true batch_size=1
2 qwen3_moe 256 strategy=fsdp expert_parallel=2 method=full keep_gathered=all batch_size=6
2 gpt_oss 1024 strategy=ulysses expert_parallel=2 method=lora experts=true recompute=full batch_size=1
2 gpt_oss 512 strategy=pipeline method=lora experts=true recompute=none batch_size=2
2 gpt_oss 512 strategy=zero3 method=lora experts=true recompute=full batch_size=2
2 mixtral 1024 strategy=ring expert_parallel=2 method=full recompute=full pair_layers=true batch_size=1
4 qwen3_moe 256 strategy=fsdp expert_parallel=2 method=full recompute=full batch_size=4
4 qwen3_moe 512 strategy=fsdp expert_parallel=4 method=lora experts=true recompute=full batch_size=4
"""
# Three quarters of a row are images of `image_tokens` each. In the models named `large_tower`, its peak is the highest.
_FOR_IMAGES = """
1 qwen3_vl 1024 image_tokens=256 strategy=ddp method=lora recompute=full batch_size=1
1 qwen3_vl 1024 image_tokens=64 strategy=ddp method=full vision=projector recompute=none batch_size=1
1 qwen3_vl 4096 image_tokens=256 strategy=ddp method=qlora vision=all recompute=full tile=true batch_size=1
1 qwen3_vl_large_tower 768 image_tokens=576 strategy=ddp method=lora recompute=full batch_size=1
1 qwen3_vl_large_tower 384 image_tokens=256 strategy=ddp method=full vision=all recompute=full batch_size=2
1 smolvlm_large_tower 448 image_tokens=320 strategy=ddp method=lora vision=projector recompute=full batch_size=1
1 gemma3 1024 image_tokens=256 strategy=ddp method=lora recompute=none batch_size=1
2 qwen3_vl 1024 image_tokens=256 strategy=fsdp method=full vision=all recompute=full batch_size=4
2 qwen3_vl 4096 image_tokens=64 strategy=ring method=lora recompute=full pair_layers=true tile=true batch_size=1
2 qwen3_vl 1024 image_tokens=256 strategy=pipeline method=lora recompute=full batch_size=4
2 qwen3_vl 512 image_tokens=64 strategy=pipeline method=full vision=all recompute=none batch_size=4
2 qwen3_vl_large_tower 768 image_tokens=256 strategy=zero3 method=lora vision=all recompute=full batch_size=2
2 gemma3 2048 image_tokens=256 strategy=ring method=lora vision=projector recompute=full batch_size=1
2 gemma3 2048 image_tokens=256 strategy=ulysses method=full vision=all recompute=none batch_size=1
2 smolvlm_large_tower 448 image_tokens=320 strategy=pipeline method=lora vision=all recompute=full batch_size=2
"""
Setting = tuple[int, str, int, list[str]]
_SECTIONS = {
    "dora": "method.",
    "objective": "",
    "group_size": "objective.",
    "strategy": "",
    "method": "",
    "name": "optimizer.",
    "experts": "method.",
    "vision": "method.",
    "image_tokens": "data.",
}
_SECTIONS |= dict.fromkeys(("offload", "keep_gathered", "shard", "expert_parallel"), "strategy.")
_SECTIONS |= dict.fromkeys(("divergence", "temperature", "sft_weight", "teacher_strategy"), "objective.")


def _settings() -> list[Setting]:
    """Each architecture under each strategy, the other choices taking turns; then other rank counts and each saving."""
    settings = []
    for turn, (architecture, strategy) in enumerate(itertools.product(ARCHITECTURES, STRATEGIES)):
        method, recompute = METHODS[(turn + turn // 6) % 3], ("none", "full", 2)[(turn + turn // 3) % 4 % 3]
        batch = ["train.batch_size=4" if turn % 4 == 1 else "train.batch_size=2", f"train.recompute={recompute}"]
        settings.append((2, architecture, LENGTHS[turn % 5], [f"strategy={strategy}", f"method={method}", *batch]))
    return settings + _parsed(_FURTHER)


def _parsed(table: str) -> list[Setting]:
    settings = []
    for line in table.strip().splitlines():
        ranks, architecture, length, *words = line.split()
        overrides = [f"{_SECTIONS.get(word.partition('=')[0], 'train.')}{word}" for word in words]
        settings.append((int(ranks), architecture, int(length), overrides))
    return settings


def accuracy(bench: Bench) -> None:
    _compare(bench, {name: bench.model(name, **shape, **_TOKENS) for name, shape in ARCHITECTURES.items()}, _settings())


def accuracy_for_families(bench: Bench) -> None:
    """The same for hybrids, image-text models, FP8, MXFP4 and padded batches."""
    models = {name: bench.model(name, **shape, **_TOKENS) for name, shape in _FAMILIES.items()}
    tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 256}
    models["qwen3_5"] = bench.model("qwen3_5", text_config=_QWEN_3_5 | _TOKENS, vision_config=tower)
    models["qwen3_moe"] = store_quantized(models["qwen3_moe"], "fp8", (128, 128), keeps="^$")
    models["gpt_oss"] = store_quantized(models["gpt_oss"], "mxfp4")
    _compare(bench, models, _parsed(_FOR_FAMILIES))


def accuracy_for_objectives(bench: Bench) -> None:
    """The same for pairs and rated replies, whose prompt is as long as a reply, and for the student of a teacher."""
    _compare_on_plain_models(bench, _parsed(_FOR_OBJECTIVES))


def accuracy_for_teachers(bench: Bench) -> None:
    """The same for a teacher's pass."""
    student = bench.model("llama", **_GROUPED | {"num_hidden_layers": 1}, **_TOKENS)
    _compare(bench, {"llama": student}, _parsed(_FOR_TEACHERS), of_teacher=True)


def accuracy_for_rewards(bench: Bench) -> None:
    """The same for GRPO, whose peak may be in its sampling or in its update."""
    _compare_on_plain_models(bench, _parsed(_FOR_REWARDS))


def accuracy_for_dora(bench: Bench) -> None:
    _compare_on_plain_models(bench, _parsed(_FOR_DORA))


def _compare_on_plain_models(bench: Bench, listed: list[Setting]) -> None:
    shapes = ARCHITECTURES | _FAMILIES
    _compare(bench, {name: bench.model(name, **shapes[name], **_TOKENS) for _, name, _, _ in listed}, listed)


def accuracy_for_experts(bench: Bench) -> None:
    """The same for adapted and spread experts."""
    listed, shapes = _parsed(_FOR_EXPERTS), ARCHITECTURES | _FAMILIES
    shapes["qwen3_moe"] = shapes["qwen3_moe"] | {
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 96,
    }
    models = {name: bench.model(name, **shapes[name], **_TOKENS) for name in ("qwen3_moe", "gpt_oss", "mixtral")}
    models["gpt_oss"] = store_quantized(models["gpt_oss"], "mxfp4")
    _compare(bench, models, listed)


def accuracy_for_images(bench: Bench) -> None:
    """The same for data with images."""
    listed = _parsed(_FOR_IMAGES)
    names = {name for _, name, _, _ in bench.some(listed)}
    _compare(bench, {name: image_jobs.model(bench, name, _GROUPED, VOCABULARY) for name in names}, listed)


def _data(bench: Bench, length: int, overrides: list[str]) -> list[str]:
    """Write rows of `length` tokens that suit the job's `overrides`, and return the overrides that name them."""
    settings = dict(override.split("=") for override in overrides)
    if "data.image_tokens" in settings:
        return [f"data.path={image_jobs.data(bench, length, int(settings['data.image_tokens']))}"]
    if settings.get("objective") == "distill":
        # A teacher's batch has 16 sequences, and its plan is for a full batch.
        file = bench.data([length] * 16, VOCABULARY)
        teacher = bench.model("llama", **_TEACHER, **_TOKENS)
        whole_batch = [f"train.steps={16 // int(settings['train.batch_size'])}"] * (
            "objective.teacher_strategy" in settings
        )
        return [f"data.path={file}", f"data.max_length={length}", f"objective.teacher={teacher}", *whole_batch]
    if settings.get("objective") == "grpo":
        file = bench.data([length // 2] * 12, VOCABULARY, prompts=[length // 2] * 12)
        replies = [
            f"objective.max_new_tokens={bench.scaled(length // 2)}",
            f"objective.reward={rewards.__file__}:varied",
        ]
        return [f"data.path={file}", *replies]
    if settings.get("objective") == "kto":
        file = bench.rated([(length // 2, length // 2, number % 2 == 0) for number in range(12)], VOCABULARY)
    elif "objective" in settings:
        file = bench.pairs([(length // 2,) * 3] * 12, VOCABULARY)
    else:
        file = bench.data([length] * 12, VOCABULARY)
    return [f"data.path={file}", f"data.max_length={length}"]


def _compare(bench: Bench, models: dict[str, Path], listed: list[Setting], of_teacher: bool = False) -> None:
    errors, listed = [], bench.some(listed)
    for ranks, group in itertools.groupby(sorted(listed, key=lambda setting: setting[0]), lambda setting: setting[0]):
        if ranks > bench.most_ranks:
            continue
        settings = [setting for setting in group if bench.can_run(setting[-1])]
        common = ["data.packing=false", "train.micro_batch_size=1", "train.steps=2"]
        jobs = [
            [f"model.name={models[name]}", *common, *_data(bench, length, overrides), *overrides]
            for _, name, length, overrides in settings
        ]
        for (_, name, length, overrides), result in zip(
            settings, bench.run(ranks, "peak_of_teacher" if of_teacher else "peak_apart_from_host", *jobs), strict=True
        ):
            plan = result["plan"]["teacher"]["plan"] if of_teacher else result["plan"]
            pairs = [
                (device["peak_bytes"], peak)
                for device, (peak,) in zip(plan["devices"], result["measured"], strict=True)
            ]
            by_rank = [planned / measured - 1 for planned, measured in pairs]
            errors.append(by_rank)
            worst = max(range(ranks), key=lambda rank: abs(by_rank[rank]))
            what = f"{ranks} × {name} at {length}, {' '.join(overrides)}"
            print(f"    {by_rank[worst]:+6.1%}  {mebibytes(*pairs[worst]):<24} {what}", flush=True)
    worsts, over = [max(map(abs, by_rank)) for by_rank in errors], f"over {len(errors)} settings"
    bench.judge("mean error of the worst rank", mean(worsts), over, at_most=0.03)
    bench.judge("worst error", max(worsts), over, at_most=0.08)
    bench.judge("most too low", max(0, -min(map(min, errors))), over, at_most=0.03)


def host_memory(bench: Bench) -> None:
    """A CPU rank's tensors are all in host memory, the offloaded ones among them. Here those are most of the peak."""
    if bench.on_gpus:
        raise CannotRun("on a GPU, scripts/gpu-check records the pinned memory")
    model = bench.model("llama", **_GROUPED | {"num_hidden_layers": 24}, vocab_size=1000)
    lengths = {"activations": [1536, 90, 400, 700, 200, 1100], "optimizer": [64, 20] * 3, "all": [256, 20, 90] * 2}
    settings = bench.some(itertools.product(("fsdp", "zero3"), lengths))
    jobs = [
        [
            *(f"model.name={model}", f"data.path={bench.data(lengths[offload], 1000)}", "data.packing=false"),
            *(f"strategy={strategy}", f"strategy.offload={offload}", "train.batch_size=2", "train.steps=3"),
            *(["method=lora", "method.rank=1", "train.tile=true"] if offload == "activations" else ["method=full"]),
            "train.keep_attention=false",
        ]
        for strategy, offload in settings
    ]
    for (strategy, offload), result in zip(settings, bench.run(2, "peak_of_tensors", *jobs), strict=True):
        planned, measured = result["plan"]["devices"][0]["peak_bytes"], max(peak for (peak,) in result["measured"])
        what = f"{strategy} with offload={offload}, the plan's error"
        bench.judge(what, abs(planned / measured - 1), mebibytes(planned, measured), at_most=0.1)
