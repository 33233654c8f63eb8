"""A model's own process: it loads the model, and then runs one batch after another."""

import gc
import os
import signal
import socket
import sys
from functools import partial

from PIL.Image import Image

from orchestrator.providers.local import errors, pictures, wire
from orchestrator.providers.local.line import Line, Opened
from orchestrator.providers.local.lookup import make_model
from orchestrator.providers.local.model import LocalModel, ModelRequest


def serve(line: Line) -> None:
    try:
        model = make_model(line.load.model)
        model.load(line.load.device, **line.load.options)
        line.send(wire.Loaded(frozenset(model.per_request)))
    except Exception as error:
        line.send(errors.raised(error))
        return
    while batch := line.next_batch():
        answer = _run(model, batch)
        (line.send if _has_images(answer) else line.send_now)(answer)
        if isinstance(answer, wire.Raised) and answer.cause == "fatal":
            return
        if isinstance(answer, wire.Raised) and answer.cause == "memory":
            _free_memory()


def _run(model: LocalModel, batch: Opened) -> wire.Done | wire.Raised:
    requests = [each for each in batch if isinstance(each, ModelRequest)]
    try:
        results = iter(_generate(model, requests) if requests else [])
        in_order = (next(results) if isinstance(each, ModelRequest) else each for each in batch)
        return wire.Done(list(map(_to_wire, in_order)))
    except Exception as error:
        return errors.raised(error)


def _generate(model: LocalModel, requests: list[ModelRequest]) -> list[object]:
    given = list(requests)
    results: object = model.generate(given)
    if len(given) == len(requests) and given != requests:  # Its results could be in either order.
        raise TypeError("generate must not reorder its batch; sort a copy")
    if not isinstance(results, list | tuple):
        raise TypeError(f"generate must return a list, not {type(results).__name__}")
    if len(results) != len(requests):  # Nobody could tell whose each one is.
        raise TypeError(f"generate gave {len(results)} results for {len(requests)} requests")
    for result in results:
        # These are the device's trouble, though the model caught them for one request.
        if isinstance(result, Exception) and errors.raised(result).cause in ("memory", "fatal"):
            raise result
    return list(results)


def _to_wire(result: object) -> wire.Made | wire.Refused:
    if isinstance(result, Exception):
        return errors.refused(result)
    try:
        return list(map(_plain, result if isinstance(result, list | tuple) else [result]))
    except (OSError, TypeError, ValueError) as error:
        return wire.Refused("bad_output", f"the model's output cannot be used: {error}")


def _plain(output: object) -> str | bytes | wire.Pixels:
    if isinstance(output, str):
        return str(output)
    if isinstance(output, bytes | bytearray | memoryview):
        return bytes(output)
    if isinstance(output, Image):
        return pictures.to_pixels(output)
    raise TypeError(f"expected str, bytes or a PIL image, not {type(output).__name__}")


def _has_images(answer: wire.Done | wire.Raised) -> bool:
    results = answer.results if isinstance(answer, wire.Done) else []
    outputs = (output for made in results if isinstance(made, list) for output in made)
    return not all(isinstance(output, str) for output in outputs)


def _free_memory() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()


def main() -> None:
    # A service manager signals every process, but this one stops only when its worker says so.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        usual = signal.signal(number, lambda *_: None)
        # The model must still be able to stop processes of its own.
        os.register_at_fork(after_in_child=partial(signal.signal, number, usual))
    stream, tickets = (socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:3])
    stream.set_inheritable(False)
    tickets.set_inheritable(False)
    del sys.argv[1:]  # A module may parse them as it is imported.
    line = Line(stream, tickets)
    try:
        serve(line)
    finally:
        line.close()


if __name__ == "__main__":
    main()
