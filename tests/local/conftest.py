import tempfile
from pathlib import Path

import pytest

from tests.local.stage import Stage

ROOT = Path(__file__).parents[2]


@pytest.fixture
def stage(sandbox, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.syspath_prepend(ROOT)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    with tempfile.TemporaryDirectory() as folder:  # Short enough for a socket's address.
        stage = Stage(sandbox, f"{folder}/stage")
        yield stage
        stage.close()
