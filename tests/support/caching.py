"""Probing and tracing each tiny model once in a process, where those are not under test."""

from contextlib import contextmanager
from unittest.mock import patch

from launcher.model import spec
from launcher.planning import planner

_find_traits, _make_profile = spec.find_traits, planner.ModelProfile
_traits, _profiles = {}, {}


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
