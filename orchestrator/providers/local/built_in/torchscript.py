"""`torchscript:PATH`: a saved module, whose `forward` says what it is to be given."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any

import numpy
import torch
from PIL.Image import Image
from pydantic import Field

from orchestrator.providers import sizes
from orchestrator.providers.local.built_in import pictures
from orchestrator.providers.local.built_in.common import Table, answer, locate
from orchestrator.providers.local.model import LocalModel, ModelRequest, Result

_EXPECTED = (
    "forward may take a List[str] of prompts, a List[int] of seeds, and either a Tensor of images "
    "and one of masks or, with the option `noise`, one Tensor of noise; "
    "it must return a Tensor of NCHW images or a List[str]"
)
# One request's item of each list or tensor, by the name of the argument.
_Row = dict[str, Any]


class Options(Table):
    range: list[float] = Field([0, 1], min_length=2, max_length=2)
    noise: Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1)] | None = None
    max_pixels: Annotated[int, Field(ge=1)] = sizes.MAX_PIXELS


class TorchScript(LocalModel):
    def __init__(self, source: str) -> None:
        self._source = source

    def load(self, device: str, **options: Any) -> None:
        self._options = Options.read(options, "option")
        self._low, self._high = self._options.range
        if self._low >= self._high:
            raise ValueError("the option 'range' must go from low to high, as in [-1, 1]")
        self._device = device
        self._module = _load(locate(self._source), device)
        self._roles = _roles(self._module, noise=bool(self._options.noise))
        self._dtype = _dtype(self._module)

    def generate(self, batch: list[ModelRequest]) -> Sequence[Result]:
        return answer(batch, self._prepare, _fits, self._run)

    def _prepare(self, request: ModelRequest) -> _Row:
        if len(request.inputs) > 1:
            raise ValueError("the model takes at most one input image")
        given = {"prompt": request.prompt, "seed": request.seed} | self._tensors(request)
        for role in ("input image", "mask"):
            if role in given and role not in self._roles:
                raise ValueError(f"the model takes no {role}")
        values = {}
        for role, argument in self._roles.items():
            if role in given:
                values[argument.name] = given[role]
            elif not isinstance(argument.type, torch.OptionalType):
                raise ValueError(f"the model needs one {role}")
        # The worker itself warns of a size that is not the one asked for.
        for name in sorted(request.params.keys() - {"n", "seed", "size"}):
            request.warn(f"{name} was ignored: a TorchScript model takes no params")
        return values

    def _tensors(self, request: ModelRequest) -> dict[str, Any]:
        tensors = {}
        if self._options.noise:
            generator = torch.Generator().manual_seed(request.seed)
            tensors["noise"] = torch.randn(self._options.noise, generator=generator)
        if request.inputs:
            image = pictures.flatten(self._within_limit(request))
            tensors["input image"] = self._low + _channels(image) * (self._high - self._low)
            if request.mask is not None:
                tensors["mask"] = _channels(pictures.resize(request.mask, image.size)).round()
        return tensors

    def _within_limit(self, request: ModelRequest) -> Image:
        image = request.inputs[0]
        if image.width * image.height <= self._options.max_pixels:
            return image
        size = pictures.nearest(image.size, self._options.max_pixels, step=8, shortest=8)
        request.warn(f"the input was scaled down to {pictures.spell(size)}")
        return pictures.resize(image, size)

    def _run(self, group: list[_Row]) -> Sequence[Result]:
        arguments = {a.name: self._column(group, a.name) for a in self._roles.values()}
        try:
            with torch.no_grad():
                output = self._module(**arguments)
        except torch.jit.Error as error:
            if refusal := re.search(r"^builtins\.ValueError: (.*)", str(error), re.MULTILINE):
                raise ValueError(refusal[1]) from error
            raise
        if len(output) != len(group):
            raise RuntimeError(f"the model gave {len(output)} results for {len(group)} requests")
        return output if isinstance(output, list) else self._images(output)

    def _column(self, group: list[_Row], name: str) -> Any:
        if name not in group[0]:
            return None
        items = [row[name] for row in group]
        if isinstance(items[0], torch.Tensor):
            return torch.stack(items).to(self._device, self._dtype)
        return items

    def _images(self, output: Any) -> Sequence[Result]:
        if output.ndim != 4 or output.shape[1] not in (1, 3, 4):
            raise RuntimeError(
                f"the model's output is {list(output.shape)}, not NCHW with 1, 3 or 4 channels"
            )
        low, high = (0, 255) if output.dtype == torch.uint8 else (self._low, self._high)
        scaled = (output.detach().cpu().float() - low) / (high - low)
        return [pictures.from_array(values) for values in scaled.permute(0, 2, 3, 1).numpy()]


def _load(path: str, device: str) -> Any:
    try:
        return torch.jit.load(path, map_location=device).eval()
    except RuntimeError as error:
        if "PytorchStreamReader" not in str(error):
            raise
        raise ValueError(f"{path} is damaged, or was not written by torch.jit.save") from error


def _dtype(module: Any) -> Any:
    """That of its weights. A frozen module has them as constants."""
    constants = (node.output().toIValue() for node in module.graph.findAllNodes("prim::Constant"))
    tensors = (each for each in chain(module.parameters(), constants) if torch.is_tensor(each))
    return next((t.dtype for t in tensors if t.is_floating_point() and t.ndim > 1), torch.float32)


def _roles(module: Any, *, noise: bool) -> dict[str, Any]:
    """The argument of `forward` that each part of a request goes to."""
    if not hasattr(module, "forward"):
        raise ValueError(f"the module has no forward: {_EXPECTED}")
    schema = module.forward.schema
    unused = {
        "List[str]": ["prompt"],
        "List[int]": ["seed"],
        "Tensor": ["noise"] if noise else ["input image", "mask"],
    }
    roles = {}
    for argument in schema.arguments[1:]:
        optional = isinstance(argument.type, torch.OptionalType)
        if left := unused.get(str(argument.type.getElementType() if optional else argument.type)):
            roles[left.pop(0)] = argument
        elif not argument.has_default_value():
            raise ValueError(f"there is nothing to give {argument.name!r} in {schema}: {_EXPECTED}")
    returns = str(schema.returns[0].type)
    if not roles or returns not in ("Tensor", "List[str]") or (noise and "noise" not in roles):
        raise ValueError(f"{schema} does not fit: {_EXPECTED}")
    return roles


def _fits(group: list[_Row], row: _Row) -> bool:
    return _shapes(row) == _shapes(group[0])


def _shapes(row: _Row) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in row.items()}


def _channels(image: Image) -> Any:
    return torch.from_numpy(numpy.atleast_3d(numpy.array(image))).permute(2, 0, 1) / 255
