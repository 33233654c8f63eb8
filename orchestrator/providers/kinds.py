"""The provider kinds that a routes file may name."""

from orchestrator.providers.adapter import Adapter
from orchestrator.providers.openai import OpenAI
from orchestrator.routing.routes_file import Kinds

ADAPTERS: dict[str, type[Adapter]] = {"openai": OpenAI}
KINDS: Kinds = {
    kind: (adapter.entry_type, adapter.member_type) for kind, adapter in ADAPTERS.items()
}
