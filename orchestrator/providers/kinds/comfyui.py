"""ComfyUI's prompt queue."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

from orchestrator.domain.errors import unknown_name
from orchestrator.domain.failure import Code, Failure
from orchestrator.domain.generation import MediaKind
from orchestrator.domain.lease import RemoteJob
from orchestrator.domain.request import MAX_IMAGE_BYTES
from orchestrator.providers import media, sizes
from orchestrator.providers.adapter import Missing, Pending, Polled
from orchestrator.providers.api import HttpAdapter, at
from orchestrator.providers.call import Answer, Call, InputImage
from orchestrator.providers.entries import HttpEntry
from orchestrator.providers.http import NotListening
from orchestrator.providers.kinds.comfyui_workflow import Graph, WorkflowMember
from orchestrator.routing.abilities import Abilities
from orchestrator.routing.entries import Count
from orchestrator.routing.snapshot import Member

_MODEL_FILES = (".safetensors", ".sft", ".ckpt", ".pt", ".pth", ".bin", ".gguf", ".onnx")


class ComfyUIEntry(HttpEntry):
    endpoints = "prompt"

    base_url: str = "http://127.0.0.1:8188"
    # One runs and one waits, so the GPU is never idle. The rest wait where they can fail over.
    max_concurrency: Count | None = 2

    def abilities(self, kind: MediaKind, member: WorkflowMember) -> Abilities:
        self.only_serves("image", kind)
        return member.abilities()


class ComfyUI(HttpAdapter, Polled):
    entry_type = ComfyUIEntry
    member_type = WorkflowMember

    def classify(self, status: int, body: Any) -> Code | None:
        no_node = "does not exist" in str(at(body, "error", "message"))
        no_node = no_node or at(body, "error", "type") == "missing_node_type"
        no_file = any(
            at(error, "type") == "value_not_in_list"
            and str(at(error, "extra_info", "received_value")).endswith(_MODEL_FILES)
            for error in _node_errors(body)
        )
        return "model_not_found" if no_node or no_file else None

    def explain(self, body: Any) -> str | None:
        details = [f"{at(e, 'message')}: {at(e, 'details')}" for e in _node_errors(body)]
        return "; ".join(details) or super().explain(body)

    async def generate(self, call: Call) -> RemoteJob:
        request = {"prompt": await self._graph(call), "prompt_id": call.id}
        queued = (await self.buy(call, "prompt", json=request)).json()
        job = RemoteJob(id=queued["prompt_id"])
        # It queues a prompt that has any valid output, and leaves the broken ones out.
        broken = (queued.get("node_errors") or {}).values()
        skipped = [node for errors in broken for node in errors.get("dependent_outputs") or ()]
        ours = call.member.options.get("output")
        if ours in skipped or (broken and not ours):
            with suppress(Failure):
                await self.cancel(job)
            raise self.error_inside(400, queued)
        return job

    async def poll(self, call: Call, job: RemoteJob) -> Answer | Failure | Pending:
        try:
            # The queue first: a prompt that leaves it is in the history by then.
            if job.id in await self._queued("queue_running", "queue_pending"):
                return Pending()
            record = (await self.ask_json(f"history/{quote(job.id, safe='')}")).get(job.id)
        except NotListening as failure:
            raise Missing(failure.message) from None  # Its queue lived in its memory.
        if record is None:
            raise Missing("it is in neither the queue nor the history")
        if at(record, "status", "status_str") == "error":
            return _failure(dict(record["status"]["messages"]))
        ours = call.member.options.get("output")
        made = [out for node, out in record["outputs"].items() if ours in (None, node)]
        images = [image for out in made for image in out.get("images") or ()]
        # The others are previews, unless the member asks for that very node.
        saved = [image for image in images if ours or image["type"] == "output"]
        if not saved:
            where = f"the node {ours}" if ours else "the workflow"
            return Failure("no_output", f"{where} saved no image; it needs a SaveImage node")
        return Answer(images=[await self._view(image) for image in saved])

    async def cancel(self, job: RemoteJob) -> bool:
        try:
            await self.tell("queue", "POST", json={"delete": [job.id]})
        except NotListening:
            return True
        # Before 0.3.57 an interrupt ignores the id, and stops whatever is running.
        if job.id in await self._queued("queue_running"):
            await self.tell("interrupt", "POST", json={"prompt_id": job.id})
        return True

    async def check(self, members: Sequence[Member]) -> str:
        system = (await self.ask_json("system_stats"))["system"]
        for member in members:
            for node in member.options["workflow"].values():
                await self._check_node(node)
        return f"ComfyUI {system.get('comfyui_version', '')} has its workflows' nodes and models"

    async def _check_node(self, node: Any) -> None:
        name = node["class_type"]
        described = (await self.ask_json(f"object_info/{quote(name, safe='')}")).get(name)
        if described is None:
            raise Failure("model_not_found", f"the node {name} is not installed")
        for field, value in node["inputs"].items():
            choices = (at(described, "input", "required", field) or [None])[0]
            is_model = str(value).endswith(_MODEL_FILES) and isinstance(choices, list)
            if is_model and value not in choices:
                raise Failure("model_not_found", unknown_name("model file", value, choices))

    async def _graph(self, call: Call) -> Graph:
        slots, saved = call.member.options["slots"], call.member.options["workflow"]
        graph = {name: node | {"inputs": dict(node["inputs"])} for name, node in saved.items()}
        # The server picks no seed, so the saved one would give the same picture every time.
        values: dict[str, Any] = {"seed": secrets.randbits(32), "n": 1} | call.params
        values |= sizes.nearest_size(values["size"]) if "size" in values else {}
        values |= call.member.extra_body | {"prompt": call.prompt}
        for name in values.keys() & slots.keys():
            for node, field in slots[name]:
                graph[node]["inputs"][field] = values[name]
        for number, ((node, field), image) in enumerate((await _images(call, slots)).items()):
            graph[node]["inputs"][field] = await self._upload(image, f"{call.id}-{number}")
        for node in graph.values():
            # A repeated graph is answered from the cache, with files that may be gone.
            if isinstance(node["inputs"].get("filename_prefix"), str):
                node["inputs"]["filename_prefix"] += f"_{call.id[:8]}"
        return graph

    async def _upload(self, image: InputImage, stem: str) -> str:
        stored = await self.ask_json(
            "upload/image", "POST", form={"type": "temp"}, files=[("image", stem, image)]
        )
        return (
            "/".join(filter(None, (stored["subfolder"], stored["name"]))) + f" [{stored['type']}]"
        )

    async def _queued(self, *lists: str) -> set[str]:
        queue = await self.ask_json("queue")
        return {item[1] for name in lists for item in queue[name]}

    async def _view(self, image: Any) -> bytes:
        query = urlencode({name: image[name] for name in ("filename", "subfolder", "type")})
        return (await self.ask(f"view?{query}", max_bytes=MAX_IMAGE_BYTES)).body


async def _images(call: Call, slots: Any) -> dict[tuple[str, str], InputImage]:
    targets = slots.get("inputs", ())
    images = {
        (node, field): image for (node, field), image in zip(targets, call.inputs, strict=True)
    }
    for node, field in slots.get("mask", ()):
        if call.mask and (node, field) in images:  # One LoadImage gives the picture and its mask.
            images[node, field] = await asyncio.to_thread(
                media.with_hole, images[node, field], call.mask
            )
        else:
            images[node, field] = await media.mask_for(call, "transparent")
    return images


def _node_errors(body: Any) -> list[Any]:
    nodes = at(body, "node_errors")
    listed = [at(node, "errors") for node in nodes.values()] if isinstance(nodes, dict) else []
    return [error for errors in listed for error in errors or ()]


def _failure(messages: dict[str, Any]) -> Failure:
    error = messages.get("execution_error")
    if error is None:
        return Failure("unavailable", "the prompt was interrupted")
    said = f"{error.get('exception_type')}: {error.get('exception_message')}"
    out_of_memory = "outofmemory" in said.lower().replace(" ", "")
    message = f"node {error.get('node_id')} ({error.get('node_type')}) raised {said}"
    return Failure("unavailable" if out_of_memory else "invalid_request", message)
