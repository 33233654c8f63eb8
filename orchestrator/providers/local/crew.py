"""One provider's processes in one worker: how many there are, and on which devices."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable

from orchestrator.domain.errors import ConfigError
from orchestrator.providers.local import devices
from orchestrator.providers.local.backlog import Backlog
from orchestrator.providers.local.entry import LocalEntry
from orchestrator.providers.local.slot import EXIT_PATIENCE, Slot, log

FIND_DEVICES_AGAIN = 10.0
# A backlog that lasts this long gets another process.
GROW_AFTER = 1.0


class Crew:
    def __init__(
        self, name: str, backlog: Backlog, on_change: Callable[[], object], *, lazy: bool
    ) -> None:
        """A `lazy` crew has one process at most, and only once a job waits for it."""
        self.slots: list[Slot] = []
        self._name = name
        self._backlog = backlog
        self._on_change = on_change
        self._lazy = lazy
        self._entry: LocalEntry | None = None
        self._devices: list[devices.Device] = []
        self._no_devices: str | None = None
        self._find_devices_at = 0.0
        self._had_time_at = time.monotonic()

    @property
    def ready(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.phase == "ready"]

    @property
    def problem(self) -> str | None:
        """Why it is down. One that is only loading has no problem."""
        errors = [slot.load_error for slot in self._kept]
        return self._no_devices or (errors[0] if errors and all(errors) else None)

    @property
    def range(self) -> tuple[int, int]:
        if self._lazy or not self._entry:
            return 0, 1
        return self._entry.processes or (len(self._devices), len(self._devices))

    def adjust(self, entry: LocalEntry | None) -> None:
        """For an entry that loads the same."""
        self._entry = entry
        for slot in self._kept:
            slot.entry = entry or slot.entry

    def replace(self, entry: LocalEntry | None) -> None:
        self._entry = entry
        self._devices, self._no_devices, self._find_devices_at = [], None, 0
        for slot in self._kept:
            slot.retire()

    async def find_devices(self) -> None:
        entry, found, problem = self._entry, [], None
        if not entry or self._devices or time.monotonic() < self._find_devices_at:
            return
        try:
            found = await asyncio.to_thread(devices.find, entry.devices)
        except ConfigError as error:
            problem = str(error)
        if self._entry and self._entry.recipe == entry.recipe:
            if problem and problem != self._no_devices:
                log.warning("cannot load a model", extra={"provider": self._name, "error": problem})
            self._devices, self._no_devices = found, problem
            self._find_devices_at = time.monotonic() + FIND_DEVICES_AGAIN
            self._on_change()

    def tend(self, *, has_work: bool, neighbours: Iterable[Slot]) -> None:
        """`neighbours` are the processes of all of the worker's providers."""
        for slot in [slot for slot in self.slots if slot.life.done()]:
            self.slots.remove(slot)
            self._on_change()
            slot.life.result()
        for slot in self.slots:
            slot.kill_if_hung()
        if self._entry and self._devices:
            self._grow(self._entry, has_work, Counter(slot.device for slot in neighbours))
            self._shrink(self._entry, has_work)

    async def close(self) -> None:
        for slot in self.slots:
            if slot.batches:  # Their jobs have been given up.
                slot.kill()
        try:
            lives = asyncio.gather(*(slot.life for slot in self.slots))
            await asyncio.wait_for(lives, EXIT_PATIENCE * 2)
        except TimeoutError:
            log.warning("a model's process did not exit", extra={"provider": self._name})

    @property
    def _kept(self) -> list[Slot]:
        return [slot for slot in self.slots if not slot.is_retired]

    def _grow(self, entry: LocalEntry, has_work: bool, taken: Counter[devices.Device]) -> None:
        least, most = self.range
        # Processes that are stopping count, since they still hold their memory.
        wanted = max(least, 1) if has_work else least
        if self._is_behind() and has_work:
            # No more load at once than are at work, since those may yet catch up.
            wanted = max(wanted, min(len(self.slots) + 1, 2 * len(self.ready)))
        elif self.problem:  # The fault may be one device's.
            wanted = max(wanted, min(len(self.slots) + 1, len(set(self._devices))))
        while len(self.slots) < min(wanted, most):
            own = Counter(slot.device for slot in self.slots)
            device = min(self._devices, key=lambda device: (own[device], taken[device]))
            slot = Slot(self._name, entry, device, most, self._backlog, self._on_change)
            slot.load_error = self.problem  # It stays down until one of them has loaded.
            self.slots.append(slot)

    def _is_behind(self) -> bool:
        if not self.ready or not all(slot.batches for slot in self.ready):
            self._had_time_at = time.monotonic()
        return time.monotonic() - self._had_time_at > GROW_AFTER

    def _shrink(self, entry: LocalEntry, has_work: bool) -> None:
        (least, most), kept = self.range, self._kept
        unused = [slot for slot in kept if slot.unused_for > entry.idle_timeout]
        # Those that have not loaded go first, or a broken one might be all that is left.
        unready = [slot for slot in kept if slot.phase != "ready"]
        if len(kept) > most:
            (unready or kept)[-1].retire()
        # While it is down it is offered no jobs, so its processes have to go on trying.
        elif len(kept) > least and unused and not has_work and not self.problem:
            (unready or unused)[-1].retire()
