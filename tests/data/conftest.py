import pytest

from tests.support.caching import cached_analysis


@pytest.fixture(autouse=True)
def models_are_analysed_once():
    with cached_analysis():
        yield
