"""GRPO's loss: a policy gradient on replies that the model itself has just written."""

from dataclasses import replace

import torch

from launcher.data.batches import Batch, SequenceSet
from launcher.data.rollouts import RolloutSet
from launcher.model.forward.logits import LogitRule
from launcher.model.forward.micro_batch import MicroBatch
from launcher.model.forward.training_model import Loss
from launcher.objectives.base import Objective, TargetLogProbs

# The cap on a token's importance weight, which keeps one unlikely token from deciding a step.
MOST_IMPORTANCE = 3


class PolicyGradient(Objective):
    """The loss is -(advantage × log-probability), as a mean over the step's reply tokens.

    Each round of replies gets one update. So PPO's ratio of the new policy to the old is 1, its clipping does nothing,
    and this loss has the same gradient as PPO's.

    A server that samples the replies gives slightly different probabilities than training does. If its
    log-probabilities are known, each token is also weighted by min(our probability / the server's, 3), which has no
    gradient.
    """

    # Both are summed over the replies that are trained on. `RolloutBatches` turns them into means over those.
    metrics = ("entropy", "sampler_gap")

    def loss(self, log_probs: TargetLogProbs, micro_batch: MicroBatch) -> Loss:
        rule = log_probs.rule
        temperature = self.settings.temperature
        # Dividing the logits by the temperature is the same as dividing their scale and their soft cap.
        tempered = LogitRule(rule.scale / temperature, rule.cap and rule.cap / temperature)
        per_target = replace(log_probs, rule=tempered).per_target()  # [targets]
        detached = per_target.detach()

        # The micro-batches that the planner traces, and that warm an engine up, have no advantages.
        weights = torch.ones_like(detached) if micro_batch.advantages is None else micro_batch.advantages
        gap = detached.new_zeros(())
        if micro_batch.sampler_log_probs is not None:
            log_ratio = detached - micro_batch.sampler_log_probs
            weights = weights * log_ratio.exp().clamp(max=MOST_IMPORTANCE)
            gap = log_ratio.abs().sum()
        return Loss(-(weights * per_target).sum(), measured=torch.stack([-detached.sum(), gap]))

    def count(self, sequences: SequenceSet, batch: Batch) -> int:
        assert isinstance(sequences, RolloutSet)
        return sequences.reply_tokens
