"""What the whole fleet can do at one moment, and why a member is down."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from orchestrator.domain.failure import ACCOUNT_FAULTS
from orchestrator.domain.generation import Error, Record
from orchestrator.routing.lane import Lane
from orchestrator.routing.snapshot import Member, Snapshot

# The breaker for the provider itself. Each API key has one more, for its account's faults.
ANY_KEY = "*"
# The kind of provider that only the workers which are told to can serve.
LOCAL = "local"
# The kind that dial-out workers serve, through the worker of a server.
REMOTE = "remote"


class LiveProvider(Record):
    config: dict[str, Any]
    revision: int
    # Its max_concurrency or requests_per_minute is used up.
    at_limit: bool
    # By an operator, whatever its entry says.
    disabled: bool = False

    @property
    def enabled(self) -> bool:
        return bool(self.config["enabled"]) and not self.disabled


class Breaker(Record):
    """A breaker that is open or paused. Times are seconds from now, by the database's clock."""

    provider: str
    model: str
    key_id: str
    probe_in: float | None
    paused_for: float | None
    # None for a key that has yet to be tried, and gets one probe because another circuit is open.
    changed_ago: float | None
    error: Error | None


class Advert(Record):
    """What a worker serves: its routes (None for all), and its key id for each provider."""

    routes: list[str] | None
    keys: dict[str, str]
    # Its local or remote providers with nothing ready: those on their way, and why others are not.
    loading: list[str] = Field(default=[])
    problems: dict[str, str] = Field(default={})
    # False once it has stopped or fallen silent. It is still waited for, for a minute.
    live: bool = True

    def serves(self, route: str) -> bool:
        return self.routes is None or route in self.routes


@dataclass(frozen=True)
class Outage:
    # It is stored with other owners' jobs, so it never quotes the provider, who may quote a prompt.
    cause: str
    breaker: Breaker | None = None

    @property
    def needs_person(self) -> bool:
        if self.breaker is None:
            return True
        return self.breaker.error is not None and self.breaker.error.code in ACCOUNT_FAULTS


class Fleet(Record):
    routes: dict[str, int]
    providers: dict[str, LiveProvider]
    breakers: list[Breaker]
    adverts: list[Advert]

    def kind_of(self, provider: str) -> str:
        """Empty for one that was removed."""
        return str(self.providers[provider].config["kind"]) if provider in self.providers else ""

    def breaker(self, member: Member, key_id: str) -> Breaker | None:
        wanted = (member.provider, member.model, key_id)
        return next((b for b in self.breakers if (b.provider, b.model, b.key_id) == wanted), None)

    def open_breaker(self, member: Member, key_id: str) -> Breaker | None:
        """The breaker, if any, that stops calls to the member with this key."""
        found = (self.breaker(member, ANY_KEY), self.breaker(member, key_id))
        return next((b for b in found if b and b.probe_in is not None), None)

    def serving(self, provider: str) -> list[Advert]:
        """The running workers that serve it, on any route."""
        return [advert for advert in self.adverts if advert.live and provider in advert.keys]

    @staticmethod
    def problem(provider: str, workers: list[Advert]) -> str | None:
        problems = (advert.problems.get(provider) for advert in workers if advert.live)
        return next(filter(None, problems), None)

    def outage(self, member: Member, route: str) -> Outage | None:
        """Why no worker can call the member now. A member that is only busy has no outage."""
        provider = self.providers.get(member.provider)
        if provider is None:
            return Outage("its provider was removed")
        if not provider.enabled:
            by_hand = f"; `orchestrator enable {member.provider}` undoes that"
            return Outage("it is disabled" + (by_hand if provider.config["enabled"] else ""))
        workers = [advert for advert in self.adverts if advert.serves(route)]
        if not workers and provider.config["kind"] != REMOTE:
            return Outage("no worker serves its route")
        serving = [advert for advert in workers if member.provider in advert.keys]
        problem = self.problem(member.provider, workers)
        # A worker that has stopped is not waited for where its successor cannot load the model.
        if problem and not any(advert.live for advert in serving):
            return Outage(problem)
        if not serving:
            return Outage(unserved(member.provider, provider.config))
        keys = [advert.keys[member.provider] for advert in serving]
        breakers = [breaker for key in keys if (breaker := self.open_breaker(member, key))]
        # A new key's first call is waited for, so that it sends no jobs to a dearer tier.
        if len(breakers) < len(keys) or any(b.changed_ago is None for b in breakers):
            return None
        code = breakers[0].error and breakers[0].error.code
        return Outage(f"its breaker is open ({code})", breakers[0])

    def outages(self, lane: Lane, snapshot: Snapshot) -> list[Outage]:
        """The outage of each of the lane's members, or nothing if any of them is up."""
        found = [self.outage(snapshot.members[index], snapshot.route) for index in lane.usable]
        outages = [outage for outage in found if outage]
        return outages if len(outages) == len(found) else []


def unserved(name: str, config: dict[str, Any]) -> str:
    if config["kind"] == LOCAL:
        return f"no worker serves it; start one with `--local {name}`"
    if config["kind"] == REMOTE:
        return "no peer is connected; start one with `orchestrator connect`"
    source = config["api_key_env"] or config["api_key_file"]
    return f"no worker has a key in {source}" if source else "no worker serves it"
