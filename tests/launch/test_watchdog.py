"""The watchdog tells a waiting rank by its code, wherever that code's file lies."""

import sys
from types import SimpleNamespace

import pytest
import torch.distributed.distributed_c10d

from launcher.engines.local_update import LocalUpdateEngine
from launcher.launch.membership import Membership
from launcher.launch.watchdog import is_waiting
from launcher.model.forward.training_model import TrainingModel
from launcher.parallel.context_group import ContextGroup
from launcher.training.checks.links import check_links
from launcher.training.trainer import Trainer


def frame_in(code):
    return SimpleNamespace(f_globals=vars(sys.modules[code.__module__]))


@pytest.mark.parametrize(
    "code", [torch.distributed.all_reduce, Membership, check_links, LocalUpdateEngine, ContextGroup, Trainer]
)
def test_a_rank_waits_where_it_reads_a_collectives_result(code):
    assert is_waiting(frame_in(code))


@pytest.mark.parametrize("code", [TrainingModel, torch.nn.Linear])
def test_a_rank_in_the_model_is_working(code):
    assert not is_waiting(frame_in(code))
