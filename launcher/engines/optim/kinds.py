"""The table of optimizers: the state that each keeps, and the memory that it takes."""

from dataclasses import dataclass

# PyTorch's names for an optimizer's first and second moments.
MOMENT_NAMES = {1: "exp_avg", 2: "exp_avg_sq"}


@dataclass(frozen=True)
class OptimizerMemory:
    # The bytes of optimizer state for each element of the trainable weights.
    state_bytes: float
    # The temporary memory of an optimizer step on the CPU, counted in fp32 copies of the tensor being updated.
    step_copies: float = 0


@dataclass(frozen=True)
class OptimizerKind:
    # The moments that the optimizer keeps and a checkpoint stores: 1 for the first, 2 for the second.
    moments: tuple[int, ...]
    memory: OptimizerMemory
    # The optimizer's memory under `train.precision=bf16-pure`, or None if it does not support that precision. This
    # includes a buffer that carries each weight's rounding error over to the next update (Kahan summation).
    pure_bf16_memory: OptimizerMemory | None

    def memory_in(self, precision: str) -> OptimizerMemory:
        if precision != "bf16-pure":
            return self.memory
        assert self.pure_bf16_memory, "The recipe's schema refuses this optimizer in pure bf16."
        return self.pure_bf16_memory


# The supported optimizers, keyed by the recipe's `optimizer.name`.
OPTIMIZERS = {
    "adamw": OptimizerKind(
        moments=(1, 2),
        memory=OptimizerMemory(state_bytes=8),
        pure_bf16_memory=OptimizerMemory(state_bytes=6, step_copies=0.5),
    ),
    "adamw8bit": OptimizerKind(
        moments=(1, 2),
        memory=OptimizerMemory(state_bytes=2.03, step_copies=5),
        pure_bf16_memory=None,
    ),
    "lion": OptimizerKind(
        moments=(1,),
        memory=OptimizerMemory(state_bytes=4, step_copies=3),
        pure_bf16_memory=OptimizerMemory(state_bytes=4, step_copies=0.5),
    ),
    "sgd": OptimizerKind(
        moments=(),
        memory=OptimizerMemory(state_bytes=0),
        pure_bf16_memory=OptimizerMemory(state_bytes=2),
    ),
}
