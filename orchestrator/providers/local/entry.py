"""What a routes file says about a local model."""

import re
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from orchestrator.domain.generation import MediaKind
from orchestrator.domain.request import FEATURES
from orchestrator.routing.abilities import Abilities
from orchestrator.routing.entries import MemberEntry, Period, ProviderEntry, Seconds

MAX_PROCESSES = 256
_IMPORT_PATH = re.compile(r"(?!\d)\w+(\.\w+)*:(?!\d)\w+(\.\w+)*")
_KEY_OPTION = re.compile(r"(?i)(hf_|api_|access_|(use_)?auth_)?token|\w*(api_?key|password|secret)")


class BuiltIn(NamedTuple):
    class_name: str
    # For each kind of route that it serves.
    abilities: dict[MediaKind, Abilities]


_PICTURES = {"inputs", "mask", "size", "seed", "negative_prompt"}
_CHAT = {"system", "history", "max_tokens", "temperature", "seed"}
_SCRIPTS = Abilities({"inputs", "mask", "seed"}, optional=(), open_to_params=False, max_inputs=1)
BUILT_IN = {
    "diffusers": BuiltIn(
        "Diffusers",
        {"image": Abilities({*_PICTURES, "steps", "guidance_scale", "strength"}, (), max_inputs=4)},
    ),
    "transformers": BuiltIn(
        "Transformers", {"text": Abilities({*_CHAT, "top_p", "top_k"}, (), open_to_params=False)}
    ),
    "torchscript": BuiltIn("TorchScript", {"image": _SCRIPTS, "text": _SCRIPTS}),
}


def _to_devices(value: object) -> object:
    listed = value if isinstance(value, list) and value else [value]
    return None if value is None else list(map(_to_device, listed))


def _to_device(value: object) -> str:
    match = re.fullmatch(r"(cpu|mps|cuda)|(?:cuda:)?(\d{1,3})", str(value).lower())
    if not match:
        raise ValueError(f'expected "cpu", "mps", "cuda" or a GPU such as "cuda:0", not {value!r}')
    return match[1] or f"cuda:{int(match[2])}"


def _to_range(value: object) -> object:
    if value is None:
        return None
    match [value, value] if type(value) is int else value:
        case [int(least), int(most)] if 0 <= least <= most and 1 <= most <= MAX_PROCESSES:
            return least, most
    raise ValueError(f"expected a number from 1 to {MAX_PROCESSES}, or a range such as [0, 4]")


class LocalEntry(ProviderEntry):
    model: str = Field(max_length=300)
    options: dict[str, JsonValue] = Field(default={})
    max_batch: int = Field(default=1, ge=1, le=1024)
    max_wait: Annotated[Seconds, Field(le=60)] = 0
    devices: Annotated[list[str] | None, BeforeValidator(_to_devices)] = None
    # The fewest and the most, for each worker. Left out, there is one on each device.
    processes: Annotated[tuple[int, int] | None, BeforeValidator(_to_range)] = None
    idle_timeout: Period = 300
    load_timeout: Period = 1800

    @field_validator("model")
    @classmethod
    def _names_a_model(cls, model: str) -> str:
        prefix, _, source = model.partition(":")
        if not (source.strip() if prefix in BUILT_IN else _IMPORT_PATH.fullmatch(model)):
            raise ValueError(
                "expected diffusers:ID, transformers:ID, torchscript:PATH, or a class such as "
                "my_package.models:MyModel"
            )
        if prefix.endswith(".py") or prefix == "__main__":
            raise ValueError("name the module as `import` would, without .py")
        return model

    @model_validator(mode="after")
    def _has_no_address(self) -> Self:
        self.refuse_keys_and_hosts(
            "a local model", "it has its worker's environment, such as HF_TOKEN"
        )
        for name in filter(_KEY_OPTION.fullmatch, self.options):
            raise ValueError(f"options: {name} would be stored; put it in the worker's environment")
        if "device" in self.options:
            raise ValueError("options: the device is chosen with `devices`")
        return self

    @property
    def recipe(self) -> object:
        """What a loaded process depends on. Any other key can change while it runs."""
        return self.model, self.options, self.devices

    def replaces(self, members_model: str) -> bool:
        """Whether a job's member was given its model by an earlier entry, with another one."""
        prefix = members_model.partition(":")[0]
        is_given = prefix in BUILT_IN or _IMPORT_PATH.fullmatch(members_model)
        return bool(is_given) and members_model != self.model

    def member_defaults(self) -> dict[str, Any]:
        return {"model": self.model}

    def abilities(self, kind: MediaKind, member: MemberEntry) -> Abilities:
        prefix, _, source = self.model.partition(":")
        if prefix not in BUILT_IN:
            # A model that overlooked a history would answer out of context.
            return Abilities(FEATURES - {"history"})
        if member.model not in (self.model, source):
            raise ValueError(f"its provider loads {self.model}; leave the member's model out")
        if kind not in BUILT_IN[prefix].abilities:
            raise ValueError(f"a {prefix} model cannot serve a route of the kind {kind!r}")
        return BUILT_IN[prefix].abilities[kind]
