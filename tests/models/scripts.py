"""Modules to save as TorchScript. The annotations are what makes their schemas."""

import warnings

import torch
from torch import Tensor, nn


def save(module, folder, traced_with=None):
    path = folder / "module.pt"
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if traced_with is None:
            torch.jit.script(module).save(path)
        else:
            torch.jit.trace(module, traced_with).save(path)
    return path


class Invert(nn.Module):
    def forward(self, images):
        return 1 - images


class Rectify(nn.Module):
    def forward(self, images):
        return images.relu()


class Erase(nn.Module):
    def forward(self, images, masks):
        return images * (1 - masks)


class EraseOrInvert(nn.Module):
    def forward(self, images, masks: Tensor | None):
        if masks is None:
            return 1 - images
        return images * (1 - masks)


class Channels(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, images):
        return images[:, :1].repeat(1, self.count, 1, 1)


class Normalise(nn.Module):
    """A black image becomes NaN."""

    def forward(self, images):
        return images / images.amax(dim=(1, 2, 3), keepdim=True)


class Average(nn.Module):
    def forward(self, images):
        return images.mean(dim=0, keepdim=True)


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 3 * 8 * 8), nn.Dropout(), nn.Sigmoid())

    def forward(self, noise):
        return self.layers(noise).reshape(-1, 3, 8, 8)


class Echo(nn.Module):
    def forward(self, seeds: list[int], prompts: list[str], mark: str = "!") -> list[str]:
        if "" in prompts:
            raise ValueError("say something")
        return [f"{prompt} {seeds[row]}{mark}" for row, prompt in enumerate(prompts)]


class Scale(nn.Module):
    def forward(self, images, factor: float):
        return images * factor


class Pair(nn.Module):
    def forward(self, images):
        return images, images
