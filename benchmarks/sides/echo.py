"""A model that takes no time."""

from orchestrator import LocalModel


class Echo(LocalModel):
    def generate(self, batch):
        return [request.prompt for request in batch]
