"""A model that does what its prompts say, and tells the test of each load and each batch."""

import ctypes
import io
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Client

from PIL import Image

from orchestrator import LocalModel
from orchestrator.providers import Failure

ENVIRONMENT = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "OMP_NUM_THREADS")


class OutOfMemoryError(RuntimeError):
    pass


class Scripted(LocalModel):
    def load(self, device, stage, fits=1000, tag=""):
        self.stage, self.fits, self.tag, self.is_spoilt = stage, fits, tag, False
        environment = {name: os.environ.get(name) for name in ENVIRONMENT}
        order = self.tell("load", device=device, environment=environment)
        if order == "fail":
            raise FileNotFoundError(f"weights.bin {os.environ.get('HF_TOKEN', '')}")
        if order == "crash":
            os._exit(7)

    def tell(self, what, **facts):
        with Client(self.stage) as stage:
            stage.send({"what": what, "pid": os.getpid(), **facts})
            return stage.recv()

    def generate(self, batch):
        for request in batch:
            if "stream" in request.prompt:
                request.report_text("once ")
        self.tell("batch", prompts=[r.prompt for r in batch], params=[r.params for r in batch])
        if self.is_spoilt:
            raise RuntimeError("CUDA error: device-side assert triggered")
        if len(batch) > self.fits and any(request.size for request in batch):
            raise OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if any("sort" in request.prompt for request in batch):
            batch.sort(key=lambda request: request.prompt)
        results = [self.act(request) for request in batch]
        return [result for result in results if result != "skipped"]

    def act(self, request):
        words = request.prompt.split()
        actions = [getattr(self, word) for word in words if word in ACTIONS]
        return actions[0](request) if actions else request.prompt.upper() + self.tag

    def throw(self, request):
        raise RuntimeError("the kernel failed")

    def reject(self, request):
        raise ValueError("out of memory is not a thing to draw")

    def refuse(self, request):
        return KeyError("no such style")

    def forbid(self, request):
        return Failure("content_policy", "not allowed")

    def odd(self, request):
        return ValueError("odd seed") if request.seed % 2 else "even"

    def exit(self, request):
        sys.exit(3)

    def segfault(self, request):
        ctypes.string_at(0)

    def sigkill(self, request):
        os.kill(os.getpid(), signal.SIGKILL)

    def hang(self, request):
        """Holding the GIL, so that no thread of this process can help."""
        ctypes.PyDLL(None).sleep(3600)

    def spoil(self, request):
        self.is_spoilt = True
        return RuntimeError("CUDA error: device-side assert triggered")

    def skip(self, request):
        return "skipped"

    def number(self, request):
        return 42

    def spawn(self, request):
        self.tell("spawned", child=subprocess.Popen(["sleep", "3600"]).pid)
        self.hang(request)

    def detach(self, request):
        """Dies, and leaves a process of another session with its sockets."""
        if not os.fork():
            os.setsid()
            self.tell("step")
        os._exit(1)

    def terminate(self, request):
        context = multiprocessing.get_context("fork")
        started = context.Event()
        process = context.Process(target=lambda: (started.set(), time.sleep(3600)))
        process.start()
        started.wait()
        process.terminate()
        process.join()
        return f"{process.exitcode} {sys.argv[1:]}"

    def leak(self, request):
        raise ValueError(f"401 for {os.environ['HF_TOKEN']} at {os.environ['CACHE']}")

    def limit(self, request):
        return Failure("rate_limited", "slow down")

    def stream(self, request):
        request.report_progress(0.5)
        request.report_text("upon")
        request.report_usage(output_tokens=2)
        request.warn("it is short")
        return "once upon a time"

    def plod(self, request):
        """Until the test has had enough, or the job is cancelled."""
        while not request.cancelled and self.tell("step") != "enough":
            request.report_progress(0.1)
        return "plodded"

    def seed(self, request):
        return str(request.seed)

    def picture(self, request):
        mode = request.params.get("mode", "RGB")
        return Image.linear_gradient("L").resize(request.size or (64, 48)).convert(mode)

    def jpeg(self, request):
        buffer = io.BytesIO()
        self.picture(request).save(buffer, "JPEG")
        return [buffer.getvalue(), self.picture(request)]

    def echo(self, request):
        return [*request.inputs, *filter(None, [request.mask])]


ACTIONS = set(vars(Scripted)) - {"load", "tell", "generate", "act"}


class Awaiting(Scripted):
    async def load(self, device):
        pass
