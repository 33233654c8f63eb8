"""Loading diffusers' pipelines, and what is known about their ways."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import diffusers
import torch
import transformers
from pydantic import Field

from orchestrator.providers.local.built_in.common import DType, Table, locate

Task = Literal["text to image", "image to image", "inpainting"]
Steps = Annotated[int, Field(ge=1, le=1000)]
Guidance = Annotated[float, Field(ge=0, le=100)]

# The classes that are tested to keep the requests of a batch apart. Others may pad prompts to
# the longest, share noise, or show every prompt all of the images.
_BATCHING = re.compile(r"(DDPM|StableDiffusion(XL)?(Img2Img|Inpaint)?|Flux2Klein)Pipeline")
# Steps and guidance for the distilled models whose files do not say that they are distilled.
_DISTILLED = {
    r"sd(xl)?-turbo": (4, 0.0),
    r"stable-diffusion-3\.5-large-turbo": (4, 0.0),
    r"flux.*schnell": (4, 0.0),
    r"z-image-turbo": (8, 0.0),
}
# The GPU memory that a run needs besides the weights.
_WORKING_BYTES = 4 * 2**30


class Options(Table):
    dtype: DType | None = None
    variant: str | None = None
    revision: str | None = None
    offload: bool | None = None
    lora: str | None = None
    lora_scale: float = 1.0
    steps: Steps | None = None
    guidance_scale: Guidance | None = None
    max_pixels: Annotated[int, Field(ge=64 * 64)] | None = None


def load(source: str, device: str, options: Options) -> Any:
    """The pipeline, still on the CPU."""
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        source,
        dtype=getattr(torch, options.dtype or best_dtype(source, device, options.revision)),
        variant=options.variant,
        revision=options.revision,
    )
    if not {"prompt", "batch_size"} & defaults(pipeline).keys():
        raise ValueError(f"{type(pipeline).__name__} takes no prompt, nor is it unconditional")
    if options.lora:
        pipeline.load_lora_weights(locate(options.lora))
        pipeline.fuse_lora(lora_scale=options.lora_scale)
        pipeline.unload_lora_weights()
    if hasattr(getattr(pipeline, "vae", None), "enable_slicing"):
        pipeline.vae.enable_slicing()  # Decoding a whole batch at once would be the peak of memory.
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()  # Their warnings quote the callers' prompts.
    return pipeline


def best_dtype(source: str, device: str, revision: str | None) -> DType:
    if device == "cpu":
        return "float32"
    parts = diffusers.DiffusionPipeline.load_config(source, revision=revision)
    if "transformer" in parts:
        return "bfloat16"  # They overflow in float16.
    return "float16" if "vae" in parts else "float32"


def crowds_the_gpu(pipeline: Any) -> bool:
    modules = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
    weights = sum(tensor.nbytes for module in modules for tensor in module.parameters())
    free, _ = torch.cuda.mem_get_info()
    return bool(weights + _WORKING_BYTES > free)


def by_task(loaded: Any) -> dict[Task, Any]:
    """A pipeline for each task that the weights can do. They all share those weights."""
    takes = defaults(loaded)
    if "mask_image" in takes:  # Such weights have channels for a mask, and cannot run without.
        return {"inpainting": loaded}
    makers: dict[Task, Any] = {
        "text to image": diffusers.AutoPipelineForText2Image,
        "image to image": diffusers.AutoPipelineForImage2Image,
        "inpainting": diffusers.AutoPipelineForInpainting,
    }
    found: dict[Task, Any] = {}
    for task, maker in makers.items():
        with suppress(ValueError):
            found[task] = maker.from_pipe(loaded)
    if type(loaded).__name__ == "Flux2KleinPipeline":  # AutoPipeline does not know of this one.
        found["inpainting"] = diffusers.Flux2KleinInpaintPipeline(
            **loaded.components, is_distilled=loaded.config.is_distilled
        )
    if not found and "image" in takes:
        return {"text to image": loaded, "image to image": loaded}
    return found or {"text to image": loaded}


def defaults(pipeline: Any) -> dict[str, Any]:
    """The arguments that the pipeline takes, and their defaults."""
    parameters = inspect.signature(pipeline.__call__).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}


def distilled_settings(source: str, pipeline: Any) -> tuple[int, float] | tuple[None, None]:
    name = source.lower().replace("_", "-")
    for pattern, settings in _DISTILLED.items():
        if re.search(pattern, name):
            return settings
    if type(pipeline).__name__.startswith("Flux2Klein") and pipeline.config.get("is_distilled"):
        return 4, 1.0
    return None, None


def can_batch(pipeline: Any) -> bool:
    if not _BATCHING.fullmatch(type(pipeline).__name__):
        return False
    scheduler = pipeline.scheduler
    # These draw their noise from the global generator rather than from each request's.
    return not ("SDE" in type(scheduler).__name__ or scheduler.config.get("stochastic_sampling"))


def native_edge(pipeline: Any) -> int:
    """The side of the square that the model was trained on."""
    height = defaults(pipeline).get("height")
    if isinstance(height, int):
        return height
    denoiser = getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None)
    samples = getattr(pipeline, "default_sample_size", None)
    samples = samples or getattr(denoiser, "config", {}).get("sample_size")
    return samples * getattr(pipeline, "vae_scale_factor", 1) if isinstance(samples, int) else 1024


def size_step(pipeline: Any) -> int:
    patch = 1 if hasattr(pipeline, "unet") else 2
    return max(8, patch * int(getattr(pipeline, "vae_scale_factor", 32)))


def token_limit_passed(pipeline: Any, text: str, limit: int | None) -> int | None:
    """The number of tokens that the text is cut to, if it has more."""
    # Where there are several, the last reads the most.
    tokenizers = (getattr(pipeline, f"tokenizer{end}", None) for end in ("_3", "_2", ""))
    tokenizer = next((t for t in tokenizers if hasattr(t, "model_max_length")), None)
    if tokenizer is None:
        return None
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
    limit = limit or tokenizer.model_max_length
    return limit if len(tokenizer(text).input_ids) > limit else None


def watch(pipeline: Any, on_step: Callable[[float], None]) -> None:
    """Every pipeline has a progress bar, whereas only some take a callback."""

    def progress_bar(iterable: Any = None, total: int | None = None) -> _Bar:
        return _Bar(on_step, total or len(iterable), iterable)

    for stage in (pipeline, *vars(pipeline).values()):
        if isinstance(stage, diffusers.DiffusionPipeline):
            stage.progress_bar = progress_bar


@dataclass
class _Bar:
    """As much of tqdm as pipelines use."""

    on_step: Callable[[float], None]
    total: int
    steps: Iterable[Any]
    done: int = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        for step in self.steps:
            yield step
            self.update()

    def update(self, count: int = 1) -> None:
        self.done += count
        self.on_step(min(1, self.done / self.total))
