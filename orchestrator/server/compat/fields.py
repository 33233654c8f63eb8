"""What the bodies of OpenAI's requests have in common."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from pydantic import ConfigDict

from orchestrator.db.fleet import OpenRoute
from orchestrator.domain.request import PORTABLE_PARAMS
from orchestrator.server.bodies import Body
from orchestrator.server.errors import HttpError


class Fields(Body):
    """Any other field is a parameter, which the route must have in its `allow_params`."""

    model_config = ConfigDict(extra="allow")
    # OpenAI's defaults, which libraries spell out. They ask for nothing, so no route refuses them.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # Their results could not be passed on, whatever the route allows.
    unsupported: ClassVar[Collection[str]] = ()

    model: str | None = None
    n: int | None = None
    seed: int | None = None
    user: str | None = None
    safety_identifier: str | None = None

    def params(self, route: OpenRoute) -> dict[str, Any]:
        params = {"n": self.n, "seed": self.seed}
        for name, value in (self.model_extra or {}).items():
            is_taken = name not in self.unsupported and (
                name in route.allow_params or name in PORTABLE_PARAMS
            )
            if is_taken and not isinstance(value, bytes):
                params[name] = value
            elif value not in (None, [], {}, self.defaults.get(name)):
                raise self._refusal(name[:200], route)
        return params

    def notes(self) -> dict[str, Any]:
        """For the job's metadata."""
        return self.model_dump(include={"user", "safety_identifier"}, exclude_none=True)

    def _refusal(self, name: str, route: OpenRoute) -> HttpError:
        why = (
            "" if name in self.unsupported else f": it is not in the allow_params of {route.name!r}"
        )
        return HttpError(400, "unsupported_parameter", f"{name} is not supported{why}", param=name)
