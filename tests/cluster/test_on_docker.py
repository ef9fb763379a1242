"""The drivers' conformance suite, on Docker."""

import pytest

from cluster.conformance import *  # noqa: F403

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def chosen_driver(isolated):
    """It is the usual one."""
