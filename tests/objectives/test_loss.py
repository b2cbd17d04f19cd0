import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from launcher.model.forward.logits import LogitRule, fit_logit_rule
from launcher.objectives.base import TargetLogProbs
from launcher.objectives.cross_entropy import chunk_rows, summed_loss
from tests.support import tiny
from tests.support.cases import slow_cases
from tests.support.in_process import model_and_batch
from tests.support.outcomes import Case


@pytest.mark.parametrize("rule", [LogitRule(), LogitRule(0.3), LogitRule(2.0, cap=1.5)], ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("count", [0, 1, 37])
def test_loss_and_gradients_equal_cross_entropy(rule, has_bias, is_trained, count):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(12, 53, has_bias), torch.randn(count, 12, requires_grad=True)
    targets, leaves = (
        torch.randint(53, (count,)),
        [hidden, *[*head.requires_grad_(is_trained).parameters()] * is_trained],
    )
    logits = head(hidden) * rule.scale
    logits = rule.cap * torch.tanh(logits / rule.cap) if rule.cap else logits
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    found = summed_loss(hidden, head, targets, rule, rows=8)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found * 0.7, leaves), torch.autograd.grad(expected * 0.7, leaves))


def test_a_head_trained_on_a_gpu_gets_chunks_that_repay_rewriting_its_gradient():
    qwen3_06b = (8192, 1024, 151936)
    assert (chunk_rows(*qwen3_06b, trains_head_on_gpu=True), chunk_rows(*qwen3_06b, False)) == (1024, 220)


def test_only_scaling_and_capping_are_taken_for_a_rule():
    assert fit_logit_rule(lambda x: x / 8, 50) == LogitRule(0.125)
    assert fit_logit_rule(lambda x: 30 * torch.tanh(x / 30), 50) == LogitRule(pytest.approx(1), 30)
    assert fit_logit_rule(lambda x: x.clamp(-30, 30), 50) is None
    assert fit_logit_rule(lambda x: x[:-2], 50) is None


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_nothing_grows_with_length_times_vocabulary_or_length_squared(tmp_path, architecture):
    length, vocabulary = 2048, 4001
    folder = tiny.save_model(tmp_path / "model", architecture, vocab_size=vocabulary, sliding_window=1500)
    model, batch = model_and_batch(folder, tiny.documents((length - 40, range(length)), 40), "method=full")
    saved = {}

    def remember(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 4
        return tensor

    with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(remember, lambda tensor: tensor):
        model(batch).backward()
    assert largest.elements < length * length / 4
    assert sum(saved.values()) < length * vocabulary


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bigcode"])
@pytest.mark.parametrize("training", [True, False])
def test_changing_one_packed_document_leaves_the_next_untouched(tmp_path, architecture, training):
    folder = tiny.save_model(tmp_path / "model", architecture)
    second = tiny.documents((11, range(11)), seed=5)
    losses = []
    for seed in (1, 2):
        model, batch = model_and_batch(folder, tiny.documents((9, (3,)), seed=seed) + second)
        batch.target_positions, batch.targets = batch.target_positions[1:], batch.targets[1:]
        assert batch.target_positions.tolist() == list(range(9, 19))  # None at 8, where the documents meet.
        losses.append(model.train(training)(batch).item())
    assert losses[0] == losses[1]


@pytest.mark.parametrize("rule", [LogitRule(), LogitRule(2.0, cap=1.5)], ids=str)
@pytest.mark.parametrize("count", [0, 37])
def test_each_targets_log_probability_can_be_weighed_by_itself(rule, count):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(12, 53), torch.randn(count, 12, requires_grad=True)
    targets, weights, leaves = torch.randint(53, (count,)), torch.randn(count), [hidden, *head.parameters()]
    logits = rule.cap * torch.tanh(head(hidden) * rule.scale / rule.cap) if rule.cap else head(hidden)
    expected = logits.log_softmax(1)[torch.arange(count), targets]
    found = TargetLogProbs(hidden, head, targets, rule, chunk=8).per_target()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one @ weights, leaves) for one in (found, expected)))


@slow_cases(*(Case(2, f"strategy={s}", "gemma2", probe="loss_from_each_target") for s in ("ring", "zero3", "pipeline")))
def test_an_objective_made_of_each_targets_log_probability_is_exact_under_every_engine(outcome):
    outcome.assert_equals_one_process()
    assert len(outcome.probed[-1]) >= outcome.case.steps
