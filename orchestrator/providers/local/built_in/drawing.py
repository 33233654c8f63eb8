"""One request for an image, checked and put in a pipeline's terms."""

from math import ceil
from typing import Annotated, Any

from PIL import Image, ImageOps
from pydantic import ConfigDict, Field

from orchestrator.domain.errors import unknown_name
from orchestrator.providers.local.built_in import pictures, pipelines
from orchestrator.providers.local.built_in.common import Table
from orchestrator.providers.local.built_in.pictures import Size
from orchestrator.providers.local.model import ModelRequest

# These carry the request itself, or change the shape or the size of the answer.
_RESERVED = frozenset(
    {"prompt", "image", "mask_image", "width", "height", "num_inference_steps", "generator"}
    | {"batch_size", "num_images_per_prompt", "output_type", "return_dict", "padding_mask_crop"}
)
_SHORTEST = 64
_MOST_REFERENCES = 4


class Params(Table):
    model_config = ConfigDict(extra="allow")

    size: Annotated[str, Field(pattern=r"^[1-9][0-9]{0,8}x[1-9][0-9]{0,8}$")] | None = None
    n: int | None = None
    seed: int | None = None
    negative_prompt: str | None = None
    steps: pipelines.Steps | None = None
    guidance_scale: pipelines.Guidance | None = None
    strength: Annotated[float, Field(ge=0.01, le=1)] | None = None


class Drawing:
    """Making one raises a ValueError if the pipeline cannot do what is asked."""

    def __init__(self, request: ModelRequest, pipeline: Any, options: pipelines.Options) -> None:
        self.request = request
        self.pipeline = pipeline
        self._options = options
        self._takes = pipelines.defaults(pipeline)
        self._params = Params.read(request.params, "param")
        self.extras = self._extras()
        # The arguments that a group has in common, and those that it lists for each request.
        self.shared = self.extras | self._schedule() | self._guidance()
        self.own = self._prompts()
        if "prompt" in self._takes:  # An unconditional model has just one size.
            size = self._size()
            self.shared |= self._taken(width=size[0], height=size[1])
            self.own |= self._images(size)

    @property
    def batches(self) -> bool:
        # An extra argument such as `prompt_2` may have to be as long as the batch.
        return pipelines.can_batch(self.pipeline) and not (self.extras or self._has_references)

    def finish(self, image: Image.Image) -> Image.Image:
        if self._params.negative_prompt and not self._used_negative_prompt():
            self.request.warn("negative_prompt was ignored: the model ran without such guidance")
        if self.request.mask is None:
            return image
        # The autoencoder changes every pixel a little, so what is not edited is put back.
        size = image.size if self.request.size else self.request.mask.size
        original, mask = _cover(self.request.inputs[0], size), _cover(self.request.mask, size)
        return Image.composite(pictures.resize(image, size).convert(original.mode), original, mask)

    @property
    def _has_references(self) -> bool:
        """Whether the inputs are shown to the model, rather than noised and drawn over."""
        return bool(self.request.inputs) and not {"strength", "mask_image"} & self._takes.keys()

    def _taken(self, **arguments: Any) -> dict[str, Any]:
        return {k: v for k, v in arguments.items() if k in self._takes and v is not None}

    def _setting(self, name: str, default: Any = None) -> Any:
        return self.shared.get(name, self._takes.get(name, default))

    def _extras(self) -> dict[str, Any]:
        extras = self._params.model_extra or {}
        allowed = self._takes.keys() - _RESERVED
        for name in extras.keys() - allowed:
            raise ValueError(unknown_name("param", name, allowed | Params.model_fields.keys()))
        return extras

    def _schedule(self) -> dict[str, Any]:
        usual: Any = self._options.steps or self._takes.get("num_inference_steps")
        steps = self._params.steps or usual
        strength = self._params.strength or (0.75 if self.request.mask is None else 1.0)
        if "strength" not in self._takes:
            if self._params.strength:
                self.request.warn("strength was ignored: the model has no use for it here")
        elif steps * strength < 1:  # Only that share of the steps is run, and it would be none.
            steps = ceil(1.001 / strength)
            self.request.warn(f"steps was raised to {steps}, so that this strength runs one")
        if steps == 1000 and self.pipeline.scheduler.config.get("steps_offset"):
            steps = 999  # The offset would carry the last step off the end of the schedule.
        return self._taken(num_inference_steps=steps, strength=strength)

    def _guidance(self) -> dict[str, Any]:
        asked = self._params.guidance_scale
        guided = "guidance_scale" in self._takes and not self.pipeline.config.get("is_distilled")
        if asked and asked > 1 and not guided:
            self.request.warn("guidance_scale was ignored: the model runs without guidance")
        scale = self._options.guidance_scale if asked is None else asked
        if self._takes.get("true_cfg_scale", 1) > 1:  # Qwen-Image is guided by this one.
            return self._taken(true_cfg_scale=scale)
        return self._taken(guidance_scale=scale)

    def _prompts(self) -> dict[str, Any]:
        # No negative prompt is not the same as an empty one, which SDXL would encode.
        negative = self._params.negative_prompt or None
        if self._setting("true_cfg_scale", 1) > 1:  # It has no effect without one.
            negative = negative or " "
        prompts = self._taken(prompt=self.request.prompt, negative_prompt=negative)
        longest = self._setting("max_sequence_length")
        if not isinstance(longest, int | None):
            raise ValueError("the param 'max_sequence_length' must be a whole number")
        for name, text in prompts.items():
            if limit := pipelines.token_limit_passed(self.pipeline, text, longest):
                self.request.warn(f"the {name} was cut to the {limit} tokens that the model reads")
        return prompts

    def _used_negative_prompt(self) -> bool:
        if "negative_prompt" not in self.own:
            return False
        if "true_cfg_scale" in self._takes:
            return bool(self._setting("true_cfg_scale") > 1)
        guided = (self._setting("guidance_scale") or 0) > 1
        return bool(getattr(self.pipeline, "do_classifier_free_guidance", guided))

    def _size(self) -> Size:
        edge = pipelines.native_edge(self.pipeline)
        pixels = self._options.max_pixels or max(edge, min(2 * edge, 1536)) ** 2
        inputs = self.request.inputs
        wanted = self.request.size or (inputs[0].size if inputs else (edge, edge))
        size = pictures.nearest(wanted, pixels, pipelines.size_step(self.pipeline), _SHORTEST)
        if wanted[0] * wanted[1] > pixels:
            self.request.warn(
                f"{pictures.spell(wanted)} is too large for the model, "
                f"which drew at {pictures.spell(size)}"
            )
        return size

    def _images(self, size: Size) -> dict[str, Any]:
        inputs = self.request.inputs
        if not inputs:
            return {}
        several = self._has_references and type(self.pipeline).__name__.startswith("Flux2")
        most = _MOST_REFERENCES if several else 1
        if len(inputs) > most:
            raise ValueError(f"{len(inputs)} input images are too many: the model takes {most}")
        if self._has_references:
            references = [_reference(image) for image in inputs]
            return {"image": references if several else references[0]}
        fit = _cover if self.request.size else pictures.resize
        if self.request.size and abs(_ratio(inputs[0].size) / _ratio(size) - 1) > 0.05:
            self.request.warn("the input was cropped to the shape of the size")
        images = {"image": pictures.flatten(fit(inputs[0], size))}
        if self.request.mask is not None:
            images["mask_image"] = fit(self.request.mask, size)
        return images


def _reference(image: Image.Image) -> Image.Image:
    size = pictures.nearest(image.size, 1024 * 1024, shortest=_SHORTEST)
    return pictures.flatten(pictures.resize(image, size))


def _cover(image: Image.Image, size: Size) -> Image.Image:
    return image if image.size == size else ImageOps.fit(image, size, Image.Resampling.LANCZOS)


def _ratio(size: Size) -> float:
    return size[0] / size[1]
