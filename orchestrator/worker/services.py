"""What the runs of a worker share."""

from dataclasses import dataclass, field

from orchestrator.db.link import Link
from orchestrator.worker.group_commit import Writes
from orchestrator.worker.objects import Objects
from orchestrator.worker.observer import Observer
from orchestrator.worker.publisher import Publisher
from orchestrator.worker.view import View


@dataclass(frozen=True)
class Services:
    link: Link
    view: View
    objects: Objects
    writes: Writes
    publisher: Publisher
    observers: list[Observer] = field(default_factory=list)
