"""LoRA on experts, and experts spread over ranks, against plain transformers and PEFT in one process."""

import itertools
from collections import Counter

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

import launcher
from launcher import BadInput, Refusal
from launcher.model.adapters.keys import as_peft_reads, keys_for_peft
from launcher.model.adapters.targets import expert_matrices
from launcher.model.skeleton import build_skeleton
from launcher.model.weights.formats.by_expert import ByExpert
from launcher.model.weights.formats.four_bit import FourBit
from launcher.parallel.expert_group import IMBALANCE
from launcher.reporting.report import render_report
from launcher.reporting.run_files import RunFiles
from tests.support import reference, tiny
from tests.support.cases import WHOLE_MATRIX, in_whole_matrix, sampled_cases, slow_cases
from tests.support.outcomes import Case
from tests.support.planning import answer, assert_sound

FAMILIES = ("mixtral", "qwen3-moe-8", "gpt-oss", "deepseek", "dbrx")
ADAPTED = "method.experts=true"
LAYOUTS = ("strategy=fsdp", "strategy=ring strategy.context_parallel=2", "strategy=ulysses strategy.context_parallel=2")
MEMORY_OPTIMIZATIONS = "train.recompute=full train.tile=true train.pair_layers=true"


def spread(ranks, overrides, architecture, method="full", degree=2, **options):
    overrides = f"{overrides} strategy.expert_parallel={degree} {ADAPTED * (method != 'full')}"
    return Case(ranks, overrides, architecture, method, **{"packing": True} | options)


def matrix():
    """Each family on two and four ranks, by each method, with the rest taking turns except with WHOLE_MATRIX."""
    others = list(itertools.product(LAYOUTS, ("", tiny.ONE_EXPERT)))
    for turn, (name, ranks, method) in enumerate(itertools.product(FAMILIES, (2, 4), ("full", "lora"))):
        for layout, rigged in others if WHOLE_MATRIX else [others[(turn + turn // 6) % 6]]:
            yield spread(ranks, layout, name + rigged, method, core=turn == 0)


@sampled_cases(
    *matrix(),
    spread(4, "strategy=fsdp", "qwen3-moe-8", "qlora", degree=4),
    spread(4, "strategy=ring strategy.context_parallel=2", "dbrx", "qlora"),
    spread(4, "strategy=fsdp strategy.shard=2 train.micro_batch_size=1", "gpt-oss", packing=False, batch_size=8),
    spread(4, f"strategy=fsdp {MEMORY_OPTIMIZATIONS}", "mixtral" + tiny.ONE_EXPERT, "lora", packing=False),
    spread(2, f"strategy=ring {MEMORY_OPTIMIZATIONS}", "gpt-oss", eval_sizes=(9, 7, 5)),
    spread(2, "strategy=fsdp strategy.keep_gathered=all train.micro_batch_size=1", "deepseek"),
    spread(2, "strategy=fsdp strategy.offload=all", "mixtral"),
    spread(2, "strategy=ring strategy.offload=optimizer", "dbrx", "lora"),
    spread(2, "strategy=ring", "deepseek-fp8", "lora"),
    spread(2, "strategy=fsdp", "gpt-oss-mxfp4", "lora"),
    spread(2, "strategy=ring", "nemotron_h", "lora"),
    spread(2, "strategy=fsdp", "qwen3_vl_moe", "lora"),
    *(spread(2, "strategy=fsdp", "llama4", method, packing=False) for method in ("full", "lora")),
)
def test_spread_experts_equal_one_process(outcome):
    outcome.assert_equals_one_process()
    audit, degree = outcome.json("audit.json"), outcome.json("plan.json")["layout"]["expert"]
    assert f"expert_parallel={degree}" in outcome.case.overrides
    if outcome.case.architecture.endswith(tiny.ONE_EXPERT) and "tile" not in outcome.case.overrides:
        assert all(counts[0] == sum(counts) for counts in audit["expert_load"].values())
        assert [bool(rank["routed_tokens"]) for rank in audit["ranks"]] == [True, False] * (outcome.case.ranks // 2)


@slow_cases(
    Case(2, f"strategy=ddp {ADAPTED}", "gpt-oss", "qlora", core=True),
    Case(2, f"strategy=pipeline {ADAPTED}", "deepseek-fp8", "lora"),
    Case(2, f"strategy=zero3 {ADAPTED}", "gpt-oss-mxfp4", "lora"),
    Case(2, f"strategy=zero3 {ADAPTED} train.recompute=none", "dbrx", "lora"),
    Case(3, f"strategy=ulysses {ADAPTED}", "mixtral", "qlora", packing=True),
    Case(2, f"strategy=fsdp strategy.expert_parallel=1 {ADAPTED}", "qwen3-moe-8", "lora"),
)
def test_an_adapter_on_experts_is_exact_under_every_engine_and_merges_into_the_published_keys(outcome, tmp_path):
    trained = outcome.assert_equals_one_process()
    launcher.export(outcome.run, tmp_path / "merged", merge=True)
    documents = outcome.steps()[0]
    merged = reference.mean_loss(reference.load(tmp_path / "merged"), documents)
    assert merged.item() == pytest.approx(reference.mean_loss(trained, documents).item(), abs=1e-5)
    folders = reference.dequantized(outcome.model), tmp_path / "merged"
    published, written = (load_file(folder / "model.safetensors").keys() for folder in folders)
    assert written == published


@slow_cases(
    *(
        spread(2, "strategy=fsdp model.adapter=null", name, "lora", steps=2)
        for name in ("gpt-oss", "deepseek", "dbrx", *in_whole_matrix("mixtral", "qwen3-moe-8"))
    )
)
def test_a_new_adapter_reaches_every_expert_and_loads_with_peft(outcome):
    assert len(outcome.metrics) == 2
    saved, model = load_file(outcome.run / "model" / "adapter_model.safetensors"), outcome.result()
    loaded = {name.replace(".default", ""): value for name, value in reference.trainable(model).items()}
    torch.testing.assert_close(loaded, saved, atol=0, rtol=0)
    on_experts = [value for key, value in saved.items() if ".experts." in key and "lora_B" in key]
    layers = len(outcome.json("audit.json")["expert_load"])
    assert len(on_experts) == layers * (3 if outcome.case.architecture == "dbrx" else 2)
    assert all(value.any() for value in on_experts)
    is_warned = any("merge_and_unload" in note for note in outcome.json("plan.json")["notes"])
    assert is_warned == (outcome.case.architecture == "dbrx")
    documents = outcome.steps()[0]
    loss = reference.mean_loss(model, documents).item()
    with reference.taking_targets_as_named():
        plain = peft.PeftModel.from_pretrained(reference.load(outcome.model), outcome.run / "model")
    assert reference.mean_loss(plain.merge_and_unload(), documents).item() == pytest.approx(loss, abs=1e-5)


@slow_cases(
    spread(
        4,
        "strategy=fsdp optimizer.name=adamw optimizer.lr=1e-3 optimizer.eps=1e-3",
        "mixtral",
        "lora",
        steps=5,
        probe="a_step_at_each_degree",
    ),
    spread(
        4,
        "strategy=fsdp optimizer.name=adamw optimizer.lr=1e-3 optimizer.eps=1e-3",
        "dbrx",
        steps=5,
        probe="a_step_at_each_degree",
    ),
)
def test_a_checkpoint_resumes_with_any_other_degree_or_none(outcome):
    outcome.assert_equals_one_process(
        lambda model: torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3, weight_decay=0)
    )


@slow_cases(
    *(
        spread(
            ranks,
            "strategy=fsdp strategy.keep_gathered=none train.recompute=full",
            name,
            method,
            ranks,
            steps=1,
            probe="collectives_in_steps",
        )
        for ranks, name, method in [(2, "mixtral", "full"), (4, "mixtral" + tiny.ONE_EXPERT, "lora")]
    )
)
def test_no_expert_weight_crosses_ranks_and_all_make_the_same_collectives(outcome):
    model, ranks = outcome.assert_equals_one_process(), outcome.case.ranks
    assert all([one[:2] for one in seen] == [one[:2] for one in outcome.probed[0]] for seen in outcome.probed)
    outside = [p for name, p in model.named_parameters() if ".experts." not in name]
    padded = sum(-(-len(p) // ranks) * ranks * p[0].nbytes for p in outside)
    assert sum(p.nbytes for p in model.parameters()) > 2.5 * padded
    moved = Counter()
    for operation, _, sizes in outcome.probed[0]:
        moved[operation] += 4 * max(int(size.split()[0]) for size in sizes)
    tokens = moved.pop("c10d.alltoall_base_.default")
    # Gathered for each pass, and reduced once.
    assert tokens and padded < sum(moved.values()) <= 3 * padded


@slow_cases(
    spread(4, "strategy=fsdp", "mixtral" + tiny.ONE_EXPERT, degree=4, sizes=(40,) * 4, probe="grouped_products")
)
def test_a_rank_that_gets_every_token_takes_no_more_at_once_than_was_planned_for(outcome):
    outcome.assert_equals_one_process()
    assert 0 < max(rows for _, rows, _, _ in outcome.probed[0]) <= IMBALANCE * 40
    assert outcome.json("audit.json")["ranks"][0]["routed_tokens"] == 3 * 3 * 4 * 40


@slow_cases(Case(2, f"strategy=ddp {ADAPTED}", "mixtral", "qlora", steps=1, probe="grouped_products"))
def test_one_4_bit_expert_of_four_is_dequantized_at_a_time_and_no_update_has_an_experts_size(outcome):
    assert len(outcome.metrics) == 1
    largest = {kind: max(one[3] for one in outcome.probed[0] if one[2] == kind) for kind in (False, True)}
    assert largest == {False: 2 * 80 * 48, True: 4 * 2 * 80 * 4}


@slow_cases(
    *(
        Case(2, f"strategy={s} train.precision=bf16", "mixtral", steps=1, probe="grouped_products")
        for s in ("ddp", "pipeline")
    ),
    spread(2, "strategy=ring train.precision=bf16", "qwen3-moe-8", "lora", steps=1, probe="grouped_products"),
)
def test_experts_compute_in_the_runs_precision(outcome):
    outcome.assert_follows_fp32()
    assert {one[0] for seen in outcome.probed for one in seen} == {"torch.bfloat16"}


@slow_cases(
    *(
        Case(2, f"{layout} train.recompute=full", "mixtral", steps=1, eval_sizes=(9, 7))
        for layout in ("strategy=fsdp strategy.expert_parallel=2", "strategy=pipeline", "strategy=ddp")
    )
)
def test_the_audit_and_the_report_show_the_load_that_the_references_routers_give(outcome):
    assert len(outcome.metrics) == 1
    model, load = outcome.start(), torch.zeros(3, 4, dtype=torch.int64)
    for document in outcome.steps()[0]:
        for layer, logits in enumerate(
            model(torch.tensor([document["input_ids"]]), output_router_logits=True).router_logits
        ):
            load[layer] += logits.topk(2).indices.flatten().bincount(minlength=4)
    audit = outcome.json("audit.json")
    assert audit["expert_load"] == {str(layer): counts for layer, counts in enumerate(load.tolist())}
    if "expert_parallel" in outcome.case.overrides:
        assert [rank["routed_tokens"] for rank in audit["ranks"]] == [load[:, :2].sum(), load[:, 2:].sum()]
    assert f"layer 2, expert 3: {load[2, 3]}" in render_report([RunFiles.read(outcome.run)])


@slow_cases(
    *(
        spread(
            2,
            f"strategy=fsdp train.router_loss=0.1 train.micro_batch_size={size}",
            "mixtral",
            packing=False,
            steps=1,
            probe="forward_passes",
        )
        for size in (1, 2)
    )
)
def test_a_step_of_one_micro_batch_balances_its_routers_without_a_second_pass(outcome):
    assert outcome.metrics[0]["router_loss"] > 1
    assert len(outcome.probed[0]) == {1: 1, 2: 4}[outcome.json("plan.json")["micro_batches"]]


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("shape", [(32, 96, 64), (32, 300, 64), (32 * 20, 48)])
def test_4_bit_experts_keep_the_values_that_they_have_as_one_tensor(shape, nested):
    whole = FourBit(torch.Size(shape), torch.float32, nested=nested)
    joined = whole.quantize(torch.randn(shape, generator=torch.manual_seed(0)), torch.device("cpu"))
    by_expert, expected = ByExpert(whole, 32), whole.dequantize(joined).view(32, -1, shape[-1])
    assert torch.equal(by_expert.matrices(by_expert.regrouped(joined).view(32, -1)[5:9]), expected[5:9])


@pytest.mark.parametrize(
    ("architecture", "degree", "ranks", "code", "said"),
    [
        ("mixtral", 3, 6, "unsupported", "4 experts. Use strategy.expert_parallel=1|2."),
        ("mixtral", 4, 6, "idle-gpu", "share the weights. Use strategy.expert_parallel=1|2."),
        ("mixtral", 4, 2, "devices", "Use strategy.expert_parallel=1|2."),
        ("llama", 2, 2, "unsupported", "this model has none"),
    ],
)
def test_a_degree_that_does_not_divide_is_refused_with_those_that_do(tmp_path, architecture, degree, ranks, code, said):
    tiny.tiny_config(architecture).save_pretrained(tmp_path)
    for strategy in ("fsdp", "auto"):
        asked = [f"model.name={tmp_path}", f"strategy={strategy}", f"strategy.expert_parallel={degree}"]
        refusal = answer(None, asked, gpus=f"{ranks}xH100")
        assert isinstance(refusal, Refusal)
        assert (refusal.code, said in refusal.message) == (code, True)


def test_keys_that_peft_would_move_are_written_so_that_it_finds_the_experts():
    config = AutoConfig.for_model("mistral_large4")
    model = build_skeleton(config, torch.float32, False)
    matrices = expert_matrices(model)[:2]
    lora = peft.LoraConfig(target_modules=["o_proj"], target_parameters=matrices)
    key = f"base_model.model.{matrices[0].rpartition('.')[0]}.lora_A.weight"
    written = keys_for_peft(model, lora, [key])[key]
    assert as_peft_reads(model, lora, [written]) == {written: key}


def test_what_cannot_have_an_adapter_on_experts_is_told_what_to_set(tmp_path):
    tiny.tiny_config("llama").save_pretrained(tmp_path)
    with pytest.raises(BadInput, match=r"method\.experts=false"):
        launcher.plan(None, [f"model.name={tmp_path}", ADAPTED], cpu_ranks=1)
    with pytest.raises(BadInput, match=r"method\.dropout=0"):
        launcher.load_recipe(None, ["model.name=any", ADAPTED, "method.dropout=0.1"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "hardware"),
    [
        ("qwen3-30b-a3b-qlora", {"gpus": "2xRTX4090"}),
        ("deepseek-v3-lora", {"gpus": "8xH200", "nodes": 4}),
        *in_whole_matrix(("gpt-oss-120b-lora", {"gpus": "8xH100"})),
    ],
)
def test_large_mixtures_plan_with_adapted_experts_at_32k(recipe, hardware):
    plan = assert_sound(answer(recipe, ["data.max_length=32k"], **hardware))
    assert plan.reached_share > 0.95
    assert any("1.25 times" in note for note in plan.notes) == (plan.layout.expert > 1)
