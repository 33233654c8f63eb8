"""The routes, prices and limits of a run. Limits are low enough for it to reach each of them."""

from dataclasses import dataclass
from decimal import Decimal

LEASE = 6
TIMEOUT = 8
RUN_TIMEOUT = 20
MAX_ATTEMPTS = 4
KINDS = {
    "painter": "openai",
    "narrow": "openai",
    "metered": "openai",
    "replicate": "replicate",
    "fal": "fal",
    "writer": "openai",
    "paced": "anthropic",
}
POLLED = ("replicate", "fal")
PRICES = {name: Decimal(cents) / 100 for cents, name in enumerate(KINDS, 1)}
MAX_CONCURRENCY = {"narrow": 4, "fal": 8}
REQUESTS_PER_MINUTE = {"paced": 100}
MAX_RUNNING = {"capped": 4}
_ROUTES = {
    "image": ("image", "", ["painter", "narrow", "metered"]),
    "edit": ("image", "", ["painter", "narrow"]),
    "polled": ("image", "", ["replicate", "fal"]),
    "text": ("text", "", ["writer", "paced"]),
    "urgent": ("image", 'deadline = "10s"', ["painter", "replicate"]),
}


@dataclass(frozen=True)
class Terms:
    jobs: int

    @property
    def budgets(self):
        """Of the owner `thrifty` and the provider `metered`. Each runs out during the run."""
        return {"thrifty": Decimal(self.jobs) / 2000, "metered": Decimal(self.jobs) / 500}

    def routes(self, webhook_url):
        return "\n".join(
            [
                *map(self._provider, KINDS),
                *(_route(name, *entry) for name, entry in _ROUTES.items()),
                f"[owners.capped]\nmax_running = {MAX_RUNNING['capped']}",
                f"[owners.thrifty]\ndaily_budget = {self.budgets['thrifty']}",
                f'[webhooks.app]\nurl = "{webhook_url}"\nsecret_env = "WEBHOOK_SECRET"',
                "timeout = 5",
            ]
        )

    def _provider(self, name):
        limits = {
            "max_concurrency": MAX_CONCURRENCY.get(name),
            "requests_per_minute": REQUESTS_PER_MINUTE.get(name),
            "daily_budget": self.budgets.get(name),
        }
        return (
            f'[providers.{name}]\nkind = "{KINDS[name]}"\nbase_url = "{{simulator}}/{name}/v1"\n'
            f'api_key_env = "PROVIDER_KEY"\ntimeout = {TIMEOUT}\nrun_timeout = {RUN_TIMEOUT}\n'
        ) + "".join(f"{key} = {value}\n" for key, value in limits.items() if value)


def _route(name, kind, more, providers):
    members = ", ".join(
        f'{{ provider = "{each}", model = "maker/model", cost = {PRICES[each]} }}'
        for each in providers
    )
    return (
        f'[routes.{name}]\nkind = "{kind}"\nmax_failover = {MAX_ATTEMPTS - 1}\n{more}\n'
        f"members = [{members}]"
    )
