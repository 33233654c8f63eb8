"""Finds the class that an entry's `model` names."""

import inspect
import pkgutil
import sys
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path

from orchestrator.domain.errors import ConfigError
from orchestrator.providers.local.entry import BUILT_IN
from orchestrator.providers.local.model import LocalModel

_EXTRA = frozenset({"accelerate", "diffusers", "jinja2", "numpy", "torch", "transformers"})


def make_model(spec: str) -> LocalModel:
    prefix, _, rest = spec.partition(":")
    return _built_in(prefix, rest) if prefix in BUILT_IN else _users(prefix, rest)


def _built_in(prefix: str, source: str) -> LocalModel:
    try:
        module = import_module(f"orchestrator.providers.local.built_in.{prefix}")
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA:
            raise
        raise ConfigError(
            f"{error.name} is missing; install the orchestrator with its extra `local`"
        ) from None
    model: LocalModel = getattr(module, BUILT_IN[prefix].class_name)(source)
    return model


def _users(module_name: str, name: str) -> LocalModel:
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):  # One of its own imports.
            raise
        nearest = get_close_matches(module_name.lower(), BUILT_IN, n=1)
        hint = f"; did you mean {nearest[0]}:{name}?" if nearest else ""
        raise ConfigError(f"{error}, installed or in {Path.cwd()}{hint}") from None
    try:
        model_type = pkgutil.resolve_name(f"{module_name}:{name}")
    except AttributeError:
        # It may be another module of that name.
        raise ConfigError(f"there is no {name} in {module!r}") from None
    if not isinstance(model_type, type) or not issubclass(model_type, LocalModel):
        raise ConfigError(f"{module_name}:{name} is not a subclass of orchestrator.LocalModel")
    if any(map(inspect.iscoroutinefunction, (model_type.load, model_type.generate))):
        raise ConfigError(f"{name}'s load and generate must not be async")
    return model_type()
