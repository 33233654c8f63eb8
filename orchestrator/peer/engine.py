"""What makes a peer's outputs: a local model's pool, or a server on the same machine."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from orchestrator.domain.errors import ConfigError
from orchestrator.domain.failure import Failure
from orchestrator.domain.generation import MediaKind
from orchestrator.domain.request import FEATURES
from orchestrator.providers.adapter import Unchecked
from orchestrator.providers.call import Answer, Call
from orchestrator.providers.holder import NoLease
from orchestrator.providers.http import Http
from orchestrator.providers.kinds import KINDS
from orchestrator.providers.local.entry import BUILT_IN, LocalEntry
from orchestrator.providers.local.pool import Pool
from orchestrator.providers.provider import Provider
from orchestrator.providers.purchase import Purchase
from orchestrator.routing import routes_file
from orchestrator.routing.fleet import LOCAL
from orchestrator.routing.snapshot import Member
from orchestrator.worker.patience import log, wait_for

FRONTED = ("cog", "comfyui")
CHECK_EVERY = 2.0
# A member may map these, but no job has a parameter of their name.
_NOT_PARAMS = {"prompt", "width", "height", "aspect_ratio"}


@dataclass(frozen=True)
class Spec:
    """`options` go to a local model's `load`. For a server, they are the keys of its member."""

    model: str
    options: dict[str, Any] = field(default_factory=dict)
    # Keys of its provider's entry.
    entry: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        prefix = self.model.partition(":")[0]
        return prefix if prefix in FRONTED else LOCAL

    def provider_table(self) -> dict[str, Any]:
        if self.kind == LOCAL:
            return {"kind": LOCAL, "model": self.model, "options": self.options, **self.entry}
        url = self.model.partition(":")[2]
        return {"kind": self.kind, **({"base_url": url} if url else {}), **self.entry}


class Engine:
    def __init__(self, spec: Spec, on_change: Callable[[], object]) -> None:
        """Raises `ConfigError` for a spec that no job could run on."""
        self._spec = spec
        self._on_change = on_change
        self._http = Http()
        self._entry = routes_file.read_provider("--model", spec.provider_table(), KINDS)
        self._pool = Pool("peer", on_change, lazy=False) if spec.kind == LOCAL else None
        config = self._entry.model_dump(mode="json")
        self.provider = Provider(config, None, self._http, pool=self._pool)
        self._turns = asyncio.Semaphore(self._entry.max_concurrency or 2**30)
        self._server_is_up = self._has_loaded = False
        self._in_doubt = asyncio.Event()
        self._complaint = ""
        self._server_problem: str | None = None
        plain = [] if self._pool else [self._member("image", "model", set())]
        # A workflow's nodes can be looked for. What a Cog model takes depends on the kind of job.
        self._checked = plain if spec.kind == "comfyui" else []

    @property
    def slots(self) -> int:
        """Twice what runs at once, so that it works on while results are sent and stored."""
        if self._pool:
            return 2 * self._pool.most_requests if self._pool.crew.ready else 0
        return 2 * (self._entry.max_concurrency or 1) if self._server_is_up else 0

    @property
    def problem(self) -> str | None:
        """Why it is down. One that is only loading has no problem."""
        return self._pool.crew.problem if self._pool else self._server_problem

    @property
    def device(self) -> str | None:
        slots = self._pool.crew.slots if self._pool else []
        return ", ".join(sorted({slot.device.name for slot in slots}))[:300] or None

    async def tend(self) -> None:
        """To be called again and again. Raises `ConfigError` if the model has never loaded."""
        await (self._tend_pool(self._pool) if self._pool else self._check_server())

    def member_for(
        self, kind: MediaKind, model: str, params: dict[str, Any], inputs: int, has_mask: bool
    ) -> Member:
        """Raises `Failure` for a job that it cannot honour."""
        needs = {*params, *["inputs"] * bool(inputs), *["mask"] * has_mask}
        try:
            member = self._member(kind, model, needs)
        except ConfigError as error:
            raise Failure("invalid_request", str(error)) from None
        lacks = needs - set(member.features) or set(member.requires) - needs
        if lacks or not member.min_inputs <= inputs <= member.max_inputs:
            raise Failure(
                "invalid_request", f"the model and the job differ in {min(lacks or {'inputs'})}"
            )
        return member

    async def make(self, call: Call) -> Answer:
        """Raises `Failure`. The call's receipt is filled in."""
        async with self._turns:
            purchase = Purchase(call, NoLease(self.provider), {}, time.monotonic())
            try:
                return await purchase.run()
            except Failure:
                self._in_doubt.set()
                raise
            except asyncio.CancelledError:
                await purchase.finish_submits()
                await purchase.cancel_remote_jobs()
                raise
            finally:
                receipt = purchase.receipt()
                call.receipt.usage, call.receipt.warnings = receipt.usage, receipt.warnings

    async def close(self) -> None:
        if self._pool:
            await self._pool.close()
        await self._http.close()

    def _member(self, kind: MediaKind, model: str, needs: set[str]) -> Member:
        """The server's routes file has said that it takes these, so they need no opting in here."""
        spec = self._spec
        own = {} if self._pool else spec.options
        if self._pool and spec.model.partition(":")[0] not in BUILT_IN:
            own = {"model": model}
        mapped = {*own.get("slots", ()), *own.get("input_names", ())} - _NOT_PARAMS
        table = {"provider": "peer", "supports": sorted(needs), **own}
        allowed = (needs | mapped) - FEATURES
        return routes_file.read_lone_member("the model", table, self._entry, KINDS, kind, allowed)

    async def _tend_pool(self, pool: Pool) -> None:
        if not pool.entry and isinstance(self._entry, LocalEntry):
            pool.configure(self._entry)
        # A peer is given no job until it is ready, so it cannot wait for one before it loads.
        pool.note_demand(True, any_left=False)
        await pool.tend(list)
        self._has_loaded |= bool(pool.crew.ready)
        if (problem := pool.crew.problem) and not self._has_loaded:
            raise ConfigError(f"the model cannot be loaded: {problem}")

    async def _check_server(self) -> None:
        self._in_doubt.clear()
        problem = None
        try:
            await self.provider.check(self._checked)
            self._server_is_up, self._complaint = True, ""
        except Unchecked:
            self._server_is_up = True
        except Failure as failure:
            self._server_is_up = False
            problem = None if failure.code == "rate_limited" else failure.message
            if failure.message != self._complaint:
                self._complaint = failure.message
                log.warning("waiting for the model's server", extra={"error": failure.message})
        self._server_problem = problem
        self._on_change()
        await asyncio.sleep(CHECK_EVERY)
        if self._server_is_up:
            await wait_for(self._in_doubt, 15 * CHECK_EVERY)
