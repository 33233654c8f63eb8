"""Makes one attempt at a member with no database and no worker, for tests of an adapter alone."""

import asyncio
import io
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from PIL import Image

from orchestrator.providers import media
from orchestrator.providers.call import Answer, Call, InputImage, Receipt
from orchestrator.providers.feed import Feed
from orchestrator.providers.holder import NoLease
from orchestrator.providers.http import Http
from orchestrator.providers.provider import Provider
from orchestrator.providers.purchase import Purchase
from orchestrator.routing.routes_file import Config

T = TypeVar("T")


class Direct:
    """Calls the first member of the first route."""

    def __init__(self, config: Config, key: str | None = None) -> None:
        self.route = next(iter(config.routes.values()))
        self.member = self.route.members[0]
        # Of the last attempt, however it ended.
        self.receipt = Receipt()
        self._entry = config.as_json()["providers"][self.member.provider]
        self._key = key

    def attempt(
        self,
        prompt: str = "a fox",
        *,
        inputs: Sequence[bytes] = (),
        mask: bytes | None = None,
        **params: Any,
    ) -> Answer:
        """Raises `Failure`."""

        async def buy(provider: Provider) -> Answer:
            feed = Feed(provider.scrubber, lambda _: None)
            images = list(map(_input_image, inputs))
            call = Call(self.route.kind, self.member, prompt, params, images, mask, feed)
            purchase = Purchase(call, NoLease(provider), {}, time.monotonic())
            try:
                return await purchase.run()
            finally:
                self.receipt = purchase.receipt()

        return self._run(buy)

    def check(self) -> str:
        return self._run(lambda provider: provider.check([self.member]))

    def _run(self, work: Callable[[Provider], Awaitable[T]]) -> T:
        async def once() -> T:
            http = Http()
            try:
                return await work(Provider(self._entry, self._key, http))
            finally:
                await http.close()

        return asyncio.run(once())


def _input_image(data: bytes) -> InputImage:
    with Image.open(io.BytesIO(data)) as image:
        mime_type = Image.MIME[image.format or ""]
        return media.still_and_upright(InputImage(data, mime_type, *image.size))
