"""PyTorch is imported within the fixtures, so that collecting other tests does not wait for it."""

import pytest


@pytest.fixture(scope="session")
def tiny_sd(tmp_path_factory):
    """The folder of a Stable Diffusion pipeline with random weights. Its own size is 64x64."""
    from tests.models import tiny

    folder = tmp_path_factory.mktemp("sd")
    tiny.stable_diffusion().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def inverting_script(tmp_path_factory):
    """The file of a TorchScript module that returns the negative of an image."""
    from tests.models import scripts

    return scripts.save(scripts.Invert(), tmp_path_factory.mktemp("script"))
