"""Every strategy with every method, and every architecture, against one process."""

import itertools
import json

import peft
import pytest
from safetensors.torch import load_file

from tests.support import tiny
from tests.support.cases import sampled_cases, slow_cases
from tests.support.outcomes import Case

STRATEGIES = ("ddp", "pipeline", "fsdp", "zero3", "ring", "ulysses")
METHODS = ("full", "lora", "qlora")
PUBLISHED = [name for name, (base, _) in tiny.ARCHITECTURES.items() if (tiny.SHAPES / base).is_dir()]
PUBLISHED = [name for name in PUBLISHED if name not in ("wide", "heavy", "deep")]
MIXTURES = ("mixtral", "dbrx", "qwen-moe")


def rotating(architectures, strategies, core=False):
    """Each pair once, with methods and packing taking turns. Three architectures give each strategy every method."""
    for (row, architecture), (column, strategy) in itertools.product(enumerate(architectures), enumerate(strategies)):
        turn = row + column
        yield Case(2, f"strategy={strategy}", architecture, METHODS[turn % 3], packing=turn % 2 == 0, core=core)


def test_the_matrix_has_every_published_shape():
    shapes = {folder.name for folder in tiny.SHAPES.iterdir() if folder.is_dir()}
    others = shapes - {tiny.ARCHITECTURES[name][0] for name in PUBLISHED}
    # These are trained by their type: below, or with the image-text models, the hybrids and the stored formats.
    types = {json.loads((tiny.SHAPES / shape / "config.json").read_text())["model_type"] for shape in others}
    trained = ("gpt-oss", "deepseek", "qwen3_moe", "gemma3", "qwen3_vl", "qwen3_5", "nemotron_h")
    assert types == {tiny.ARCHITECTURES[name][0] for name in trained}


@sampled_cases(
    *dict.fromkeys(
        [
            *(Case(3, f"strategy={s}", method=m, packing=m != "lora") for s in STRATEGIES for m in METHODS),
            *(Case(1, f"strategy={s}", method="qlora") for s in ("pipeline", "zero3", "ulysses")),
            *rotating(PUBLISHED[:3], STRATEGIES, core=True),
            *rotating([*PUBLISHED[3:], "qwen-moe"], STRATEGIES),
            *(Case(2, f"strategy={s}", "mixtral", "qlora") for s in STRATEGIES),
            *rotating(["gpt2", "gpt-oss", "deepseek", "opt"], ["pipeline", "zero3", "ulysses"]),
            *rotating(["gpt-oss", "deepseek", "qwen3_moe"], ["ring"]),
        ]
    ),
    pairwise=("strategy", "ranks"),
)
def test_equals_one_process_and_holds_its_share(outcome):
    outcome.assert_holds_its_share(outcome.assert_equals_one_process())


@slow_cases(Case(2, "strategy=fsdp model.adapter=null", "deepseek", "lora", steps=1))
def test_a_new_adapter_leaves_fused_experts_alone_whichever_peft_is_installed(outcome):
    assert outcome.metrics
    keys = list(load_file(outcome.run / "model" / "adapter_model.safetensors"))
    assert [sum(part in key for key in keys) for part in (".shared_experts.", ".0.mlp.", ".mlp.experts.")] == [12, 6, 0]
    warns = any("PEFT 0.22" in note for note in outcome.json("plan.json")["notes"])
    assert warns == peft.__version__.startswith(("0.20.", "0.21."))


@sampled_cases(
    *(Case(3, f"strategy={s}", name, packing=True) for s in ("ring", "ulysses") for name in ("mistral", "gemma2"))
)
def test_windows_and_caps_are_exact_across_split_packed_rows(outcome):
    outcome.assert_equals_one_process()


@slow_cases(
    Case(2, "strategy=fsdp", "bloom", "qlora", packing=True),
    Case(2, "strategy=pipeline", "bloom", packing=True),
    Case(2, "strategy=zero3 train.micro_batch_size=3", "doge", "lora", batch_size=6),
    Case(2, "strategy=ddp train.micro_batch_size=2", "doge", packing=True),
)
def test_models_that_keep_their_own_attention_train_on_padded_batches(outcome):
    outcome.assert_equals_one_process()
    assert "its own attention, on padded batches" in " ".join(outcome.json("plan.json")["notes"])


@slow_cases(Case(2, "strategy=ring", "bloom"))
def test_their_rows_are_not_split(outcome):
    assert all(
        error.startswith("Refused (unsupported): this model's sequences cannot be split") for error in outcome.errors
    )


# Each case's degrees: data, context, pipeline and shard.
TWO_BY_TWO = {
    Case(4, "strategy=pipeline strategy.stages=2", packing=True): (2, 1, 2, 1),
    Case(4, "strategy=pipeline strategy.stages=2", "qwen", "qlora"): (2, 1, 2, 1),
    Case(4, "strategy=fsdp strategy.shard=2"): (4, 1, 1, 2),
    Case(4, "strategy=ring strategy.shard=2 strategy.context_parallel=2", method="qlora"): (2, 2, 1, 2),
    Case(4, "strategy=zero3 strategy.context_parallel=2", packing=True): (2, 2, 1, 4),
    # Six heads allow groups of two, and there is one key head.
    Case(4, "strategy=ulysses", "bigcode", "lora"): (2, 2, 1, 4),
}


@sampled_cases(*TWO_BY_TWO)
def test_layouts_of_two_by_two(outcome):
    outcome.assert_holds_its_share(outcome.assert_equals_one_process())
    layout = outcome.json("plan.json")["layout"]
    assert tuple(layout[degree] for degree in ("data", "context", "pipeline", "shard")) == TWO_BY_TWO[outcome.case]


@sampled_cases(
    *(
        Case(2, f"strategy={strategy} strategy.offload={offload} train.clip=0.5", method=method)
        for strategy in ("fsdp", "zero3")
        for offload, method in (("optimizer", "full"), ("all", "full"), ("all", "qlora"))
    ),
    *(Case(2, f"strategy={s} strategy.offload=activations train.clip=0.5") for s in ("ddp", "pipeline")),
    pairwise=("strategy", "strategy.offload"),
)
def test_offload_and_clipping_leave_the_result_alone(outcome):
    outcome.assert_equals_one_process(clip=0.5)
    assert f"offload={outcome.json('plan.json')['offload']} " in outcome.case.overrides


@slow_cases(Case(2, "strategy=pipeline train.micro_batch_size=1", sizes=(9, 30, 4) * 6, batch_size=17, steps=2))
def test_a_pipeline_step_of_several_rounds_and_then_one_of_a_single_row(outcome):
    outcome.assert_equals_one_process()
    assert outcome.json("plan.json")["micro_batches"] == 17


@slow_cases(
    *(
        Case(2, f"strategy=pipeline strategy.device_map={{model.embed_tokens:0,lm_head:{head},{rest}}}", architecture)
        for architecture, head, rest in [
            ("llama", 0, "model.layers:1,model.layers.0:0,model.norm:1"),
            ("qwen", 1, "model.layers:0,model.norm:cuda:1"),
        ]
    )
)
def test_a_written_device_map_is_followed(outcome):
    outcome.assert_holds_its_share(outcome.assert_equals_one_process())
    device_map = outcome.json("plan.json")["device_map"]
    expected = [0, 1, 1] if outcome.case.architecture == "llama" else [0, 0, 0]
    assert [device_map[f"model.layers.{layer}"] for layer in range(3)] == expected


@slow_cases(*(Case(3, f"strategy={s}", "qwen", "lora", steps=1, probe="reads") for s in ("pipeline",)))
def test_each_stage_reads_only_its_own_weights(outcome):
    assert len(outcome.metrics) == 1
    for stage, keys in enumerate(outcome.probed):
        assert {key.partition("layers.")[2][0] for key in keys if "layers." in key} == {str(stage)}
        assert ("model.embed_tokens.weight" in keys, "lm_head.weight" in keys) == (stage == 0, stage == 2)


@slow_cases(*(Case(2, "strategy=zero3", "heavy", m, steps=1, probe="loading_peak") for m in ("lora",)))
def test_zero3_partitions_while_loading(outcome):
    assert len(outcome.metrics) == 1
    copy = (outcome.model / "model.safetensors").stat().st_size
    assert [peak / copy for (peak,) in outcome.probed] == pytest.approx([0.55] * 2, abs=0.1)


@sampled_cases(
    *(Case(2, f"strategy={s}", "mixtral", m, steps=1, probe="gathered") for s in ("zero3", "fsdp") for m in METHODS)
)
def test_no_gathered_or_dequantized_weights_wait_for_the_backward_pass(outcome):
    assert len(outcome.metrics) == 1
    assert outcome.probed == [{"seen": pytest.approx(20, abs=15), "kept": 0}] * 2
