"""Keeping attention's output, tiling, pairing and offloading leave the result alone, and do what they are for."""

import weakref
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from launcher import Refusal
from launcher.data.batches import assign_micro_batches, make_sequences
from launcher.kernels.attention.backends.aten import CpuKernel
from launcher.model.memory import offloading
from launcher.model.memory.offloading import HostOffload
from tests.support import tiny
from tests.support.cases import sampled_cases
from tests.support.corpora import corpus_of, recipe_with
from tests.support.in_process import model_and_batch, prepare
from tests.support.outcomes import Case
from tests.support.planning import answer

BOTH = "train.recompute=2 train.keep_attention=true train.tile=true"
PAIRS = "train.pair_layers=true"


@sampled_cases(
    Case(2, f"strategy=ddp {BOTH} train.micro_batch_size=1", "gpt2"),
    Case(2, f"strategy=pipeline {BOTH}", "dbrx", "lora"),
    Case(2, f"strategy=fsdp {BOTH}", "mixtral", "qlora", packing=True),
    Case(2, f"strategy=zero3 {BOTH}", "gemma2"),
    Case(2, f"strategy=ring {BOTH}", "gpt-oss", packing=True),
    Case(2, f"strategy=ulysses {BOTH}", "qwen3", "lora"),
    Case(2, "strategy=ring train.recompute=full train.keep_attention=false"),
    Case(2, f"strategy=pipeline {BOTH} strategy.offload=activations train.micro_batch_size=1", "gpt2", "lora"),
    Case(2, f"strategy=ddp {BOTH} {PAIRS} train.micro_batch_size=1", "gpt2"),
    Case(2, f"strategy=pipeline train.recompute=full {PAIRS} strategy.stages=2", "opt", "lora"),
    Case(2, f"strategy=ring {BOTH} {PAIRS} train.recompute=full", "mixtral", "qlora", packing=True),
    Case(2, f"strategy=ulysses {BOTH} {PAIRS} strategy.keep_gathered=all train.micro_batch_size=1", "gemma2"),
    Case(2, f"strategy=zero3 {BOTH} strategy.offload=activations", "qwen", "lora"),
)
def test_the_result_is_that_of_one_process(outcome):
    outcome.assert_equals_one_process()
    plan = outcome.json("plan.json")
    assert plan["pair_layers"] == (PAIRS in outcome.case.overrides)
    assert plan["tile"] == (BOTH in outcome.case.overrides)
    assert plan["keep_attention"] == plan["tile"] or plan["pair_layers"]


@pytest.fixture
def wide(tmp_path):
    return partial(model_and_batch, tiny.save_model(tmp_path / "model", "wide"), tiny.documents(64))


@pytest.mark.parametrize(("keeps", "expected"), [(False, 6), (True, 3)])
def test_kept_attention_is_computed_once(wide, monkeypatch, keeps, expected):
    model, batch = wide("method=full", recompute=3, optimizations=("keep_attention",) if keeps else ())
    calls, forward = [], CpuKernel.forward_one
    monkeypatch.setattr(CpuKernel, "forward_one", lambda *args: calls.append(None) or forward(*args))
    model(batch).backward()
    assert len(calls) == expected


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_recomputed_layer_skips_its_last_product(wide, method):
    model, batch = wide(f"method={method}", recompute=3)
    block, multiplied = model.layers[0].mlp, []
    names = {getattr(block, name).weight.data_ptr(): name for name in ("up_proj", "down_proj")}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "mm" in func.__name__:
                multiplied.extend(names[arg.data_ptr()] for arg in args if arg.data_ptr() in names)
            return func(*args, **(kwargs or {}))

    with Recorder():
        model(batch).backward()
    forward, recomputed, backward = ["up_proj", "down_proj"], ["up_proj"], ["down_proj", "up_proj"]
    assert multiplied == forward + recomputed + backward


@pytest.mark.parametrize("tiles", [False, True])
def test_in_tiles_nothing_as_wide_as_the_feed_forward_block_is_made_or_saved(wide, tiles):
    (model, batch), saved, rows = wide("method=full", optimizations=("tile",) if tiles else ()), [], set()
    model.layers[0].mlp.up_proj.register_forward_hook(lambda _, args, output: rows.add(output.shape[1]))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.shape) or tensor, lambda same: same
    ):
        model(batch).backward()
    assert (rows, (1, 64, 320) in saved) == (({8}, False) if tiles else ({64}, True))


@pytest.mark.parametrize("method", ["full", "lora"])
def test_offloaded_inputs_leave_the_device_and_return_one_layer_ahead(wide, monkeypatch, method):
    model, batch = wide(f"method={method}", recompute=3, offload="activations")
    inputs, events, copy = [], [], offloading._OffloadedTensor._copy

    def note_input(layer, args):
        inputs.append(weakref.ref(args[0].untyped_storage()))

    for layer in model.layers:
        layer.register_forward_pre_hook(note_input)
        layer.mlp.register_forward_pre_hook(lambda *_: events.append("layer"))
    monkeypatch.setattr(offloading._OffloadedTensor, "_copy", lambda *args: events.append("copy") or copy(*args))
    loss = model(batch)
    assert [storage() for storage in inputs] == [None] * 3
    loss.backward()
    assert events == ["copy", "layer"] * 3 + ["copy", "copy", "layer", "copy", "layer", "layer"]


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (None, [True, False, True]),
        (lambda hidden: hidden * 2, [True, True, False]),
        (torch.Tensor.neg_, [True, True, False]),
    ],
    ids=["plain", "copied", "in place"],
)
def test_the_second_of_a_pair_keeps_no_input_and_dropout_is_drawn_as_before(tmp_path, between, expected):
    job = tiny.save_model(tmp_path / "model", "gpt2"), tiny.documents(40), "method=full", "model.dropout=0.2"
    inputs, results = [], []
    for optimizations in ((), ("pair_layers",)):
        model, batch = model_and_batch(*job, recompute=3, optimizations=optimizations)
        if between:
            model.layers[0].register_forward_hook(lambda _, args, output: between(output))
        for layer in model.layers:
            layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
        torch.manual_seed(0)
        loss = model(batch)
        kept = [storage() is not None for storage in inputs[-3:]]
        results.append((torch.autograd.grad(loss, list(model.parameters())), torch.rand(1)))
    assert kept == expected
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_layers_are_paired_only_when_nothing_else_fits():
    unpaired = answer("long-context-64k", ["train.pair_layers=false"], longest=True, gpus="1xH100").max_context
    fitting, longer = (
        answer("long-context-64k", [f"data.max_length={unpaired + n}"], longest=True, gpus="1xH100") for n in (0, 1)
    )
    assert (fitting.pair_layers, longer.pair_layers) == (False, True)
    assert longer.max_context > 1.3 * unpaired
    offloaded = answer("long-context-64k", [f"data.max_length={unpaired + 1}"], gpus="1xH100", host_memory="512GiB")
    assert (offloaded.offload, offloaded.pair_layers) == ("activations", False)


def test_device_memory_is_reused_only_after_the_side_stream_is_done_with_it():
    """Streams are the hardware's, so here they only note who waits for whom."""
    events = []

    class Stream:
        def __init__(self, name="side"):
            self.name = name

        def wait_stream(self, other):
            events.append(f"{self.name} waits for {other.name}")

        wait_event = wait_stream

        def record_event(self):
            return self

    offload = HostOffload(torch.device("cpu"))
    offload.stream = Stream()
    offload.backend = SimpleNamespace(current_stream=lambda _: Stream("main"), stream=lambda _: nullcontext())
    hidden = torch.ones(3, requires_grad=True) * 2
    with offload.offloading(hidden):
        output = hidden.square().sum()
        events.append("layer")
    output.backward()
    assert events == [
        "side waits for main",
        "layer",
        "main waits for side",
        "side waits for main",
        "main waits for side",
    ]


@pytest.mark.parametrize(
    ("overrides", "gpus", "host_memory", "at_least"),
    [
        (["method=qlora", "method.rank=32"], "1xRTX4090", "128GiB", 100_000),
        (["method=full"], "1xH100", "1.9TB", 500_000),
        (["method=full"], "8xH100", "1.9TB", 3_700_000),
    ],
)
def test_the_longest_context_planned_for_llama_8b(overrides, gpus, host_memory, at_least):
    plan = answer(
        None, ["model.name=meta-llama/Llama-3.1-8B", *overrides], longest=True, gpus=gpus, host_memory=host_memory
    )
    assert plan.max_context >= at_least


def test_the_planner_keeps_attention_where_there_is_room_and_tiles_only_to_fit():
    roomy, tight = (
        answer("long-context-64k", [f"data.max_length={length}"], longest=True, gpus="1xH100")
        for length in ("32k", "96k")
    )
    assert (roomy.keep_attention, roomy.tile) == (True, False)
    assert (
        roomy.step_seconds
        < answer("long-context-64k", ["data.max_length=32k", "train.keep_attention=false"], gpus="1xH100").step_seconds
    )
    untiled = answer("long-context-64k", ["train.tile=false"], longest=True, gpus="1xH100").max_context
    assert tight.max_context > untiled
    assert answer("long-context-64k", [f"data.max_length={untiled + 1}"], gpus="1xH100").tile


@pytest.mark.parametrize(
    ("architecture", "overrides", "reason"),
    [
        ("llama", "train.keep_attention=true model.dropout=0.1", "its attention has dropout"),
        ("llama", "train.pair_layers=true strategy=zero3", "DeepSpeed cannot gather"),
        ("bloom", "train.tile=true", "code of their own"),
        ("mixtral", "train.tile=true train.router_loss=0.01", "router_loss"),
    ],
)
def test_where_one_would_not_be_exact_it_is_refused(tmp_path, architecture, overrides, reason):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(9))
    with pytest.raises(Refusal, match=reason):
        prepare(tiny.save_model(tmp_path / "model", architecture), data, *overrides.split())


def test_rows_of_equal_length_are_dealt_by_what_their_attention_costs(tmp_path):
    """Rows 0 and 2 are one long document each. By tokens alone they would go to the same rank."""
    file = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(64, *[8] * 8, 64, *[8] * 8))
    overrides = ("data.max_length=64", "data.shuffle=false", "train.batch_size=4")
    rows, _ = make_sequences(corpus_of(file, *overrides), None, recipe_with(*overrides))
    assert assign_micro_batches(rows.sizes(), 2, 1, 2) == [[[0, 2]], [[1, 3]]]
    assert assign_micro_batches([rows.cost(row, hidden_size=8) for row in rows.sequences], 2, 1, 2) == [
        [[0, 1]],
        [[2, 3]],
    ]
