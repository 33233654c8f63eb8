"""A model whose pictures say which prompt they are for."""

import time

from PIL import Image

from orchestrator import LocalModel


class Painter(LocalModel):
    def generate(self, batch):
        time.sleep(0.1)
        return [Image.new("RGB", (int(r.prompt.split()[-1]) + 1, 8)) for r in batch]
