"""These tests are seeded and quick. To search 25 times as long, and with a new seed:

pytest tests/properties --hypothesis-profile long --timeout 0
"""

import pytest
from hypothesis import settings

from tests.properties.world import World

settings.register_profile("long", derandomize=False, deadline=None, max_examples=5000)


@pytest.fixture
def world(sandbox):
    with World(sandbox) as world:
        yield world
