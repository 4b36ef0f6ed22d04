import pytest

from tests.correlator.bench import Bench


@pytest.fixture
def bench():
    return Bench()
