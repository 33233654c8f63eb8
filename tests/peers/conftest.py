from contextlib import ExitStack

import pytest

from tests.local.conftest import stage  # noqa: F401
from tests.peers.pool import Pool


@pytest.fixture
def pool(sandbox, cli, stage):  # noqa: F811
    with ExitStack() as stack:
        yield Pool(sandbox, cli, stage, stack)
