from collections import defaultdict

import numpy
from PIL import Image

from orchestrator.providers.local.model import ModelRequest


class Request(ModelRequest):
    """It keeps what is reported, and is cancelled after so many reports."""

    def __init__(self, prompt="a fox", seed=1, inputs=(), mask=None, cancel_after=None, **params):
        super().__init__(prompt, params, list(inputs), mask, seed, _report=self._keep)
        self.reports = defaultdict(list)
        self._cancel_after = cancel_after

    def _keep(self, what, value):
        self.reports[what].append(value)
        if sum(map(len, self.reports.values())) == self._cancel_after:
            self.cancelled = True

    @property
    def warnings(self):
        return " | ".join(self.reports["warning"])


def loaded(kind, source, **options):
    model = kind(str(source))
    model.load("cpu", **options)
    return model


def alone(model, request):
    [result] = model.generate([request])
    return result


def refusal(model, request):
    result = alone(model, request)
    assert isinstance(result, ValueError)
    return str(result)


def photo(seed=0, size=(64, 64)):
    """Grain over a tint of its own. To a model, all plain grain looks much alike."""
    random = numpy.random.default_rng(seed)
    pixels = random.integers(193, size=3) + random.integers(64, size=(size[1], size[0], 3))
    return Image.fromarray(pixels.astype(numpy.uint8))


def mask_of(box, size=(64, 64)):
    mask = Image.new("L", size)
    mask.paste(255, box)
    return mask


def difference(one, other):
    """The largest in any channel of any pixel."""
    assert (one.size, one.mode) == (other.size, other.mode)
    return numpy.abs(numpy.array(one, int) - numpy.array(other, int)).max()


def batch_sizes(module):
    """A list that gains the number of rows each time that the module runs."""
    sizes = []
    module.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    return sizes
