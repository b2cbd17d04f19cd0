"""Ways to look into a real run on each rank. Each yields what the test is given."""

import ctypes
import gc
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from launcher.engines import zero3
from launcher.hardware.heap import bytes_in_use
from launcher.kernels import GATE
from launcher.kernels.attention import backends as kernels
from launcher.kernels.selection import FusedKernels
from launcher.model.forward.micro_batch import MicroBatchMaker
from launcher.model.forward.training_model import Loss
from launcher.model.weights.files import TensorFiles
from launcher.model.weights.formats.four_bit import FourBit
from launcher.model.weights.initial import InitialValues
from launcher.objectives.supervised import SupervisedFineTuning
from launcher.parallel.plans import KernelChoice
from launcher.planning.costs.tracing.footprints import footprints_of
from launcher.runs.checkpoints.tensor_writer import TensorWriter
from launcher.training import run as training_run
from launcher.training.saving import Saver
from launcher.training.trainer import Trainer


@contextmanager
def after_loading(act):
    load = training_run.load_trainer

    def load_and_act(*args):
        trainer = load(*args)
        act(trainer.engine)
        return trainer

    # Probes watch the steps. The check of the result would add passes of its own, without gradients.
    with patch.object(training_run, "load_trainer", load_and_act), patch.object(training_run, "check_result"):
        yield


@contextmanager
def collectives():
    """Every communication, as (operation, the group's ranks, sizes)."""
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace in ("c10d", "_c10d_functional"):
                leaves = tree_leaves(args)
                groups = [leaf for leaf in leaves if isinstance(leaf, torch.ScriptObject)]
                ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(groups[0])) if groups else None
                sizes = [f"{leaf.numel()} {leaf.dtype}" for leaf in leaves if isinstance(leaf, torch.Tensor)]
                if str(func).startswith(("c10d.gather_", "c10d.scatter_")):  # The root has a tensor for each rank.
                    sizes = sorted(set(sizes))
                seen.append((str(func), ranks, sizes))
            return func(*args, **(kwargs or {}))

    with Recorder():
        yield seen


@contextmanager
def collectives_in_steps():
    """The same from the last optimizer step, without the groups of one rank."""
    last, train = [], Trainer.train

    def recorded(*args):
        with collectives() as seen:
            result = train(*args)
        last[:] = [one for one in seen if len(one[1]) > 1]
        return result

    with patch.object(Trainer, "train", recorded):
        yield last


@contextmanager
def forward_passes():
    passes = []
    with after_loading(lambda engine: engine.training_model.register_forward_pre_hook(lambda *_: passes.append(1))):
        yield passes


@contextmanager
def grouped_products():
    """For each in training: its type, its rows, whether it makes matrices' gradients, and those matrices' size."""
    seen, multiply = [], torch.nn.functional.grouped_mm

    def noted(left, right, offs):
        out = multiply(left, right, offs=offs)
        is_gradient = right.ndim == 2
        seen.append(
            (str(out.dtype), len(right if is_gradient else left), is_gradient, (out if is_gradient else right).numel())
        )
        return out

    with patch.object(torch.nn.functional, "grouped_mm", noted), after_loading(lambda engine: seen.clear()):
        yield seen


@contextmanager
def groups_by_first_use():
    """The groups that were used before any weight was loaded, and all that were used, each with its timeout in days.

    The world is left out: the cases of a launch share it, so its timeout depends on which ran before.
    """
    before, used, loaded = {}, {}, []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "c10d":
                group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
                if group.group_name != dist.group.WORLD.group_name:
                    for groups in [used] if loaded else [before, used]:
                        groups[group.group_name] = group._get_backend(torch.device("cpu")).options._timeout.days
            return func(*args, **(kwargs or {}))

    read = InitialValues.parameter
    with Recorder(), patch.object(InitialValues, "parameter", lambda *args: loaded.append(None) or read(*args)):
        yield before, used


@contextmanager
def cudnn_for_stock_attention():
    """For each pass, whether PyTorch's own attention was free to choose cuDNN."""
    allowed = []

    def watch(engine):
        engine.training_model.register_forward_pre_hook(
            lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        )

    with after_loading(watch):
        yield allowed
    allowed.append(torch.backends.cuda.cudnn_sdp_enabled())


@contextmanager
def narrow_cpu_kernel():
    """The CPU's fused kernel stands for one that cannot take wide heads. Yields each kernel's widths in training."""
    used, obstacle = set(), kernels.obstacle

    def narrow(name, needs):
        return "is too narrow" if name == "torch-cpu" and needs.head_dim > 8 else obstacle(name, needs)

    def noting(forward):
        return lambda kernel, q, *rest: used.add((type(kernel).__name__, q.shape[-1])) or forward(kernel, q, *rest)

    with ExitStack() as patches:
        patches.enter_context(patch.object(kernels, "obstacle", narrow))
        for kind in (kernels.CpuKernel, kernels.TiledKernel):
            patches.enter_context(patch.object(kind, "forward", noting(kind.forward)))
        patches.enter_context(after_loading(lambda engine: used.clear()))
        yield used


@contextmanager
def pinned_by_deepspeed():
    """The size of each buffer that DeepSpeed asks to have pinned."""
    sizes, accelerator = [], zero3._start_deepspeed("cpu").get_accelerator()
    with patch.object(accelerator, "pin_memory", lambda tensor, **_: sizes.append(tensor.nbytes) or tensor):
        yield sizes


@contextmanager
def traffic_by_pass():
    """For each pass of the last step: how many gathers, reductions within a group, and sums across groups it began."""
    marks, counts = [], []

    def watch(engine):
        accumulate = engine.accumulate

        def marked(*args):
            marks.clear()
            losses = accumulate(*args)
            for start, stop in zip(marks, [*marks[1:], len(seen)], strict=True):
                names = [name for name, _, _ in seen[start:stop]]
                counts.append(
                    [sum(kind in name for name in names) for kind in ("allgather", "reduce_scatter", "allreduce")]
                )
            del counts[: -len(marks)]
            return losses

        engine.accumulate = marked
        engine.training_model.register_forward_pre_hook(lambda *_: marks.append(len(seen)), prepend=True)

    with collectives() as seen, after_loading(watch):
        yield counts


@contextmanager
def order_of_a_step():
    """The passes, updates and making of micro-batches, and each read of a computed value, which on a GPU waits."""
    events = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            name = getattr(func, "__name__", "")
            if name in ("item", "tolist", "__float__", "__bool__", "cpu", "numpy", "nonzero"):
                events.extend(["read"] * (args[0].is_floating_point() or name == "__bool__"))
            return func(*args, **(kwargs or {}))

    def noting(event, function):
        def noted(*args):
            events.append(event)
            return function(*args)

        return noted

    def watched(*args):
        with Reads():
            return train(*args)

    def watch(engine):
        events.clear()
        engine.accumulate, engine.update = noting("passes", engine.accumulate), noting("update", engine.update)

    train = Trainer.train
    with (
        after_loading(watch),
        patch.object(Trainer, "train", watched),
        patch.object(MicroBatchMaker, "make", noting("data", MicroBatchMaker.make)),
    ):
        yield events


@contextmanager
def no_waiting_for_cuda():
    """From the second step on, CUDA raises an error if a pass or the update waits for it."""

    def watch(engine):
        calls = []

        def strict(function, *args):
            calls.append(None)
            torch.cuda.set_sync_debug_mode("error" if len(calls) > 2 else "default")
            try:
                return function(*args)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        engine.accumulate, engine.update = partial(strict, engine.accumulate), partial(strict, engine.update)

    with after_loading(watch):
        yield


@contextmanager
def compiled_layers():
    """How often a layer's first norm ran in compiled code, and how often outside it."""
    runs = torch.zeros(2)

    def count(*_):
        runs[0 if torch.compiler.is_compiling() else 1] += 1

    def watch(engine):
        for layer in engine.training_model.layers:
            layer.input_layernorm.register_forward_pre_hook(count)

    with after_loading(watch):
        yield runs


@contextmanager
def liger_footprints():
    """For the real kernels and then their stand-ins: the sizes that each allocates and saves, forward and backward."""

    def footprint(function, second):
        allocated, saved = [], []

        class Allocations(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result = func(*args, **(kwargs or {}))
                allocated.extend([result.nbytes] if "empty" in str(func) and result.numel() else [])
                return result

        first, push = torch.randn(1, 5, 32, requires_grad=True), torch.randn(1, 5, 32)
        with (
            Allocations(),
            torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t),
        ):
            torch.autograd.grad(function(first, second), first, push)
        return sorted(allocated), sorted(saved)

    def of(kernels):
        packed = footprint(lambda half, other: kernels.packed_gate(torch.cat([half, other], -1)), torch.randn(1, 5, 32))
        return [packed, *(footprint(partial(kernels.gate, name), torch.randn(1, 5, 32)) for name in ("silu", "gelu"))]

    choices = [KernelChoice(GATE, (), "liger", ())]
    yield of(FusedKernels.of(choices)), of(footprints_of(choices, on_gpus=True))


@contextmanager
def loaded_state():
    state = {}

    def look(engine):
        model = engine.model
        state["buffers"] = {name: buffer.clone() for name, buffer in model.named_buffers()}
        state["units"] = [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]
        state["trainable"] = sorted({str(p.dtype) for p in model.parameters() if p.requires_grad})
        state["frozen"] = sorted({str(p.dtype) for p in model.parameters() if not p.requires_grad})

    with after_loading(look):
        yield state


def peak_meter():
    """Returns a function that says by how much this process's resident memory has peaked since."""

    def resident(field):
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or memory freed by earlier cases would be used again unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS:")
    return lambda: resident("VmHWM:") - before


@contextmanager
def loading_peak():
    growth, load = [], training_run.load_trainer

    def measured(job, device, activity):
        if job.plan.strategy == "zero3":
            zero3._start_deepspeed(device.type)  # Or its code would count as weights, if no earlier case has loaded it.
        meter = peak_meter()
        # Earlier work leaves holes in the heap, where a tensor that is read and freed would stay resident.
        with patch.object(activity, "beat", lambda *_: ctypes.CDLL(None).malloc_trim(0)):
            loaded = load(job, device, activity)
        growth.append(meter())
        return loaded

    with patch.object(training_run, "load_trainer", measured):
        yield growth


@contextmanager
def saving_peaks():
    """For each checkpoint and for the model, the most that the heap had grown by when a tensor was written."""
    growths, heaps = [], []

    def measured(save):
        def wrapped(*args, **kwargs):
            heaps[:] = [bytes_in_use()]
            save(*args, **kwargs)
            growths.append(max(*heaps, bytes_in_use()) - heaps[0])

        return wrapped

    add = TensorWriter.add
    with (
        patch.multiple(Saver, save_checkpoint=measured(Saver.save_checkpoint), save_model=measured(Saver.save_model)),
        patch.object(TensorWriter, "add", lambda *args: heaps.append(bytes_in_use()) or add(*args)),
    ):
        yield growths


@contextmanager
def reads():
    """The keys that this rank read from weight files."""
    keys, read = [], TensorFiles.read
    with patch.object(TensorFiles, "read", lambda files, key, *rows: keys.append(key) or read(files, key, *rows)):
        yield keys


@contextmanager
def gathered():
    """How many of the first layer's whole weights were used, and how many are still in memory at the head."""
    storages, counts = [], {}
    dequantize = FourBit.dequantize

    def remember(tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def watch(engine):
        storages.clear()  # Planning dequantizes too.
        first = engine.training_model.layers[0]
        first.mlp.register_forward_pre_hook(lambda *_: [remember(p.data) for p in first.parameters()] and None)
        engine.training_model.head.register_forward_pre_hook(
            lambda *_: counts.update(
                seen=len(storages), kept=sum(bool(s() is not None and s().nbytes()) for s in storages)
            )
        )

    with after_loading(watch), patch.object(FourBit, "dequantize", lambda *args: remember(dequantize(*args))):
        yield counts


@contextmanager
def experts_used():
    used = []

    def watch(engine):
        def note(experts, args):
            used[:] = sorted({*used, *args[1].flatten().tolist()})

        engine.training_model.layers[0].mlp.experts.register_forward_pre_hook(note)

    with after_loading(watch):
        yield used


@contextmanager
def loss_from_each_target():
    """Supervised tuning, written as another objective would be. Yields how many targets each micro-batch had."""
    counts = []

    def loss(objective, log_probs, batch):
        counts.append(len(log_probs.targets))
        return Loss(-log_probs.per_target().sum())

    with patch.object(SupervisedFineTuning, "loss", loss):
        yield counts
