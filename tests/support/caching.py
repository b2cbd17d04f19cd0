"""Probing and tracing each tiny model, and checking each kernel, once in a process where those are not under test."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

from launcher.model import spec
from launcher.planning import planner
from launcher.training.checks import fused_choice, kernel_checks

_find_traits, _make_profile = spec.find_traits, planner.ModelProfile
_loss_error, _grouped_errors_once = kernel_checks.loss_error, cache(fused_choice._grouped_errors)
_traits, _profiles, _loss_errors = {}, {}, {}


def _probe_once(config, trust_remote_code):
    if (key := config.to_json_string()) not in _traits:
        _traits[key] = _find_traits(config, trust_remote_code)
    return _traits[key]


def _profile_once(model, *options):
    adapter = model.adapter and model.adapter.config.to_dict()
    key = repr((model.config().to_json_string(), adapter, model.trains_embeddings, model.quantization, options))
    if key not in _profiles:
        _profiles[key] = _make_profile(model, *options)
    return _profiles[key]


@contextmanager
def cached_analysis(traces=True):
    """Without `traces`, only the probing is reused."""
    with (
        patch.object(spec, "find_traits", _probe_once),
        patch.object(planner, "ModelProfile", _profile_once if traces else _make_profile),
    ):
        yield


def _loss_error_once(used, dtype, device, is_fused=False):
    if (key := (used.logits, dtype, device, is_fused)) not in _loss_errors:
        _loss_errors[key] = _loss_error(used, dtype, device, is_fused)
    return _loss_errors[key]


@contextmanager
def cached_kernel_checks():
    """The two slowest checks of start-up give their earlier result, if they are asked the same again."""
    with (
        patch.object(kernel_checks, "loss_error", _loss_error_once),
        patch.object(fused_choice, "loss_error", _loss_error_once),
        patch.object(fused_choice, "_grouped_errors", _grouped_errors_once),
    ):
        yield
