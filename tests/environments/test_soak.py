"""The soak's verdict. `make soak` runs the soak itself."""

import pytest

from benchmarks import soak


def series(growing=None):
    """Each wobbles by a hundredth, and the one named doubles."""
    return {
        row.series: [
            (n / 100, 50 + n % 2 / 2 + n / 2 * (row.series == growing)) for n in range(100)
        ]
        for row in soak.ROWS
    }


@pytest.mark.parametrize(
    "name", ["worker: resident MB", "server: descriptors", "claim: buffers touched"]
)
def test_it_names_what_has_grown_and_nothing_else(name):
    assert soak.report(series(), 20) == []
    assert soak.report(series(name), 20) == [name]
