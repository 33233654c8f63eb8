"""`diffusers:ID`: text to image, image to image and inpainting on one copy of the weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from orchestrator.domain.failure import Failure
from orchestrator.providers.local.built_in import pictures, pipelines
from orchestrator.providers.local.built_in.common import answer, locate_folder
from orchestrator.providers.local.built_in.drawing import Drawing
from orchestrator.providers.local.model import LocalModel, ModelRequest, Result


class _Cancelled(Exception):
    """Leaves a pipeline in mid-run."""


class Diffusers(LocalModel):
    per_request = ("seed", "negative_prompt")

    def __init__(self, source: str) -> None:
        self._source = source

    def load(self, device: str, **options: Any) -> None:
        self._options = chosen = pipelines.Options.read(options, "option")
        self._device = device
        loaded = pipelines.load(locate_folder(self._source), device, chosen)
        steps, guidance = pipelines.distilled_settings(self._source, loaded)
        chosen.steps = chosen.steps or steps
        if chosen.guidance_scale is None:
            chosen.guidance_scale = guidance
        if chosen.offload is None:
            chosen.offload = device == "cuda" and pipelines.crowds_the_gpu(loaded)
        self._offloads = chosen.offload and device != "cpu"
        if not self._offloads:
            loaded.to(device)
        self._vae = getattr(loaded, "vae", None)
        self._vae_dtype = getattr(self._vae, "dtype", None)
        self.pipelines = pipelines.by_task(loaded)

    def generate(self, batch: list[ModelRequest]) -> Sequence[Result]:
        return answer(batch, self._prepare, _fits, self._draw)

    def _prepare(self, request: ModelRequest) -> Drawing:
        task: pipelines.Task = "text to image"
        if request.inputs:
            task = "image to image" if request.mask is None else "inpainting"
        if task not in self.pipelines:
            raise ValueError(f"the model cannot do {task}, only {' and '.join(self.pipelines)}")
        return Drawing(request, self.pipelines[task], self._options)

    def _draw(self, group: list[Drawing]) -> Sequence[Result]:
        try:
            output = self._call(group)
        except _Cancelled as stop:
            return [stop] * len(group)
        except (AttributeError, LookupError, TypeError) as error:  # Extras go in unchecked.
            if not group[0].extras:
                raise
            raise ValueError(f"the model refused {', '.join(group[0].extras)}: {error}") from error
        flags = output.get("nsfw_content_detected") or output.get("nsfw_detected")
        return [
            _result(drawing, output.images[row], flagged=bool(flags and flags[row]))
            for row, drawing in enumerate(group)
        ]

    def _call(self, group: list[Drawing]) -> Any:
        pipeline = group[0].pipeline
        on_step = partial(_report, [drawing.request for drawing in group])
        on_step(0)
        pipelines.watch(pipeline, on_step)
        self._reset(pipeline)
        # For whatever ignores `generator`. Such pipelines are given one request at a time.
        torch.manual_seed(group[0].request.seed)
        return pipeline(**_arguments(group), output_type="np")

    def _reset(self, pipeline: Any) -> None:
        """Undo what a run that ended early, or another task's pipeline, did to the weights."""
        if self._vae is not None and self._vae.dtype != self._vae_dtype:
            self._vae.to(self._vae_dtype)  # SDXL widens it for a moment.
        if self._offloads:
            pipeline.enable_model_cpu_offload(device=self._device)


def _fits(group: list[Drawing], drawing: Drawing) -> bool:
    first = group[0]
    return (
        drawing.batches
        and drawing.pipeline is first.pipeline
        and drawing.shared == first.shared
        and drawing.own.keys() == first.own.keys()
    )


def _arguments(group: list[Drawing]) -> dict[str, Any]:
    # Generators on the CPU give a seed the same noise on every device.
    rows = [d.own | {"generator": torch.Generator().manual_seed(d.request.seed)} for d in group]
    own = rows[0] if len(rows) == 1 else {name: [row[name] for row in rows] for name in rows[0]}
    count = {} if "prompt" in own else {"batch_size": len(group)}
    return group[0].shared | own | count


def _report(requests: list[ModelRequest], fraction: float) -> None:
    if all(request.cancelled for request in requests):
        raise _Cancelled
    for request in requests:
        request.report_progress(fraction)


def _result(drawing: Drawing, values: Any, *, flagged: bool) -> Result:
    if flagged:
        return Failure("content_policy", "the model's safety checker withheld the image")
    image = pictures.from_array(values)
    return image if isinstance(image, Failure) else drawing.finish(image)
