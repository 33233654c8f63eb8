"""What the built-in models share: reading tables of settings, and answering a batch."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from orchestrator.domain.errors import unknown_name
from orchestrator.providers.local.model import ModelRequest, Result

DType = Literal["float32", "float16", "bfloat16"]
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
Prepared = TypeVar("Prepared")


class Table(BaseModel):
    """A model's options, or a request's params."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def read(cls, values: Mapping[str, Any], what: Literal["option", "param"]) -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            raise ValueError(unknown_name(what, name, cls.model_fields))
        raise ValueError(f"the {what} {name!r} is not valid: {problem['msg']}")


def locate(source: str) -> str:
    """A hub name as it is, or a path with `~` expanded."""
    path = Path(source).expanduser()
    if not path.exists() and not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(f"{path.absolute()} does not exist")
    return str(path)


def locate_folder(source: str) -> str:
    if Path(found := locate(source)).is_file():
        raise ValueError(f"{found} is one file; name a folder that `save_pretrained` wrote")
    return found


def answer(
    batch: list[ModelRequest],
    prepare: Callable[[ModelRequest], Prepared],
    fits: Callable[[list[Prepared], Prepared], bool],
    run: Callable[[list[Prepared]], Sequence[Result]],
) -> list[Result]:
    """Refuse the requests that `prepare` raises a ValueError for, and run the rest in groups.

    `fits` says whether a request can join a group.
    """
    results: dict[ModelRequest, Result] = {}
    groups: list[dict[ModelRequest, Prepared]] = []
    for request in batch:
        try:
            prepared = prepare(request)
        except ValueError as refusal:
            results[request] = refusal
            continue
        if group := next((g for g in groups if fits([*g.values()], prepared)), None):
            group[request] = prepared
        else:
            groups.append({request: prepared})
    for group in groups:
        try:
            results |= zip(group, run([*group.values()]), strict=True)
        except ValueError as refusal:
            if len(group) > 1:  # The pool finds out whose fault it is.
                raise
            results |= dict.fromkeys(group, refusal)
    return [results[request] for request in batch]
