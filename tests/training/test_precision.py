"""bf16, which every GPU run uses and CPU ranks do not, against the error that plain transformers has in it."""

import pytest

from tests.support import tiny
from tests.support.cases import WHOLE_MATRIX, sampled_cases, slow_cases
from tests.support.outcomes import Case

BF16 = "train.precision=bf16"
# Each of these is another one at a different size, or with different weights.
REPEATS = (
    "wide",
    "heavy",
    "deep",
    "stored-nf4",
    "stored-fp4",
    "rigged-router",
    "short-rope",
    "odd-mamba",
    "qwen3-moe-8",
)
# These have no reference. PEFT does not read back its own adapter for Laguna, transformers leaves Falcon's
# linear modules unquantized, and FSDP refuses Zamba.
LEFT_OUT = {("laguna", "lora"), ("laguna", "qlora"), ("falcon", "qlora"), ("zamba", "lora")}
# The matrix trains these in fp32, and when tiny they differ from `llama` only in their counts of heads.
LLAMAS = () if WHOLE_MATRIX else ("llama-13b", "llama-30b", "llama-2-70b", "llama-3.1-70b")
ARCHITECTURES = [name for name in tiny.ARCHITECTURES if name not in (*REPEATS, *LLAMAS)]
# Trained weights are fp32 under ddp, and only autocast narrows them; fsdp gathers them in bf16.
ENGINES = {"full": "ddp", "lora": "fsdp", "qlora": "ddp"}


@sampled_cases(
    *(
        Case(1, f"strategy={engine} {BF16}", architecture, method, sizes=(23, 14), batch_size=2, steps=1)
        for architecture in ARCHITECTURES
        for method, engine in ENGINES.items()
        if (architecture, method) not in LEFT_OUT
    ),
    *(Case(2, f"strategy={name} {BF16}", "dbrx", steps=1) for name in ("pipeline", "zero3", "ring")),
)
def test_every_architecture_takes_a_step(outcome):
    outcome.assert_follows_fp32()


@slow_cases(Case(2, f"strategy=fsdp {BF16}", method="lora", packing=True, probe="heavy_rank"))
def test_a_fault_of_a_few_percent_fails_the_comparison(outcome):
    assert outcome.errors_against_fp32()[0] < 0.1
    with pytest.raises(AssertionError, match="where plain transformers is off by"):
        outcome.assert_follows_fp32()
