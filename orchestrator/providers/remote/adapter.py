"""Passes a call to the peer whose slot its attempt has."""

from orchestrator.providers.adapter import Adapter
from orchestrator.providers.call import Answer, Call
from orchestrator.providers.remote.entry import RemoteEntry
from orchestrator.providers.remote.task import Task


class Remote(Adapter):
    entry_type = RemoteEntry
    # Set by `Provider.for_task`.
    task: Task

    async def generate(self, call: Call) -> Answer:
        return await self.task.perform(call, self.entry)
