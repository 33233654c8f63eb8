"""fal's queue API."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar
from urllib.parse import quote
from uuid import uuid4

import httpx
from pydantic import field_validator

from orchestrator.domain.failure import Code, Failure
from orchestrator.domain.generation import MediaKind
from orchestrator.domain.lease import RemoteJob
from orchestrator.providers.adapter import Missing, Pending, Polled, Unchecked
from orchestrator.providers.api import HttpAdapter, Refusal, answer_limit, at
from orchestrator.providers.call import Answer, Call
from orchestrator.providers.entries import HttpEntry
from orchestrator.providers.model_inputs import MappedMember, ModelInputs, inline
from orchestrator.routing.abilities import Abilities
from orchestrator.routing.snapshot import Member

_SUFFIXES = {"status_url": "/status", "response_url": "", "cancel_url": "/cancel"}


class FalMember(MappedMember):
    usual_names: ClassVar = {
        "size": "image_size",
        "n": "num_images",
        "inputs": "image_url",
        "mask": "mask_url",
        "system": "system_prompt",
    }

    @field_validator("model")
    @classmethod
    def _names_an_endpoint(cls, model: str) -> str:
        if not re.fullmatch(r"[\w-][\w.-]*(/[\w-][\w.-]*)+", model):
            raise ValueError("expected an endpoint's id, such as fal-ai/flux/dev")
        return model


class FalEntry(HttpEntry):
    endpoints = "fal-ai"

    base_url: str = "https://queue.fal.run"

    def abilities(self, kind: MediaKind, member: FalMember) -> Abilities:
        return member.abilities(kind)


class Fal(HttpAdapter, Polled):
    entry_type = FalEntry
    member_type = FalMember

    def credentials(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Key {key}"}

    def classify(self, status: int, body: Any) -> Code | None:
        detail = at(body, "detail")
        types = [at(item, "type") for item in detail] if isinstance(detail, list) else []
        if "content_policy_violation" in (*types, at(body, "error_type")):
            return "content_policy"
        if status == 403 and ("Exhausted balance" in str(detail) or "is locked" in str(detail)):
            return "quota"
        return "unavailable" if status == 499 else None  # Cancelled, and not by this attempt.

    async def generate(self, call: Call) -> RemoteJob:
        # Its own retries would hide an outage from the breaker. Its manual and its clients name
        # the deadline for starting differently.
        deadline = str(self.remote_deadline)
        headers = {
            "X-Fal-No-Retry": "1",
            "X-Fal-Request-Timeout": deadline,
            "X-Fal-Request-Start-Timeout": deadline,
        }
        inputs = await ModelInputs(call.member, FalMember.usual_names, None).of(call, inline)
        queued = (await self.buy(call, call.member.model, headers=headers, json=inputs)).json()
        links = {name: str(queued.get(name)) for name in _SUFFIXES}
        return RemoteJob(id=queued["request_id"], data=links | {"app": _app(call.member)})

    async def poll(self, call: Call, job: RemoteJob) -> Answer | Failure | Pending:
        state = await self.ask_json(self._link(job, "status_url"))
        if state["status"] != "COMPLETED":
            return Pending()
        call.receipt.usage = state.get("metrics")
        try:
            link = self._link(job, "response_url")
            body = await self.ask_json(link, max_bytes=answer_limit(call))
        except Refusal as refusal:
            if _is_the_jobs_own(refusal):
                refusal.billed = "maybe"
                return refusal
            if not state.get("error"):
                # It may be the model's own, unmarked. It is taken for that only if it lasts.
                raise Missing(refusal.message) if _is_a_crash(refusal) else refusal from None
        if state.get("error"):
            return self.error_inside(500, state)
        return _read(call, body)

    async def cancel(self, job: RemoteJob) -> bool:
        try:
            await self.tell(self._link(job, "cancel_url"), "PUT")
        except Refusal as refusal:
            if at(refusal.reply.json(), "status") != "ALREADY_COMPLETED":
                raise
        return True

    async def check(self, members: Sequence[Member]) -> str:
        """The queue has nothing to read but jobs, and it looks at the key before the id."""
        app = _app(members[0]) if members else "fal-ai/flux"
        try:
            await self.ask(f"{app}/requests/{uuid4()}/status")
        except Refusal as refusal:
            if at(refusal.reply.json(), "status") != "NOT_FOUND":
                raise
            return "its key works" if self.secret else "it answers"
        raise Unchecked("it answers, but not as fal's queue does")

    def _link(self, job: RemoteJob, name: str) -> httpx.URL | str:
        usual = f"{job.data['app']}/requests/{quote(job.id, safe='')}{_SUFFIXES[name]}"
        return self.own_url(job.data[name]) or usual


def _app(member: Member) -> str:
    parts = member.model.split("/")
    return "/".join(parts[: 3 if parts[0] in ("workflows", "comfy") else 2])


def _is_the_jobs_own(refusal: Refusal) -> bool:
    """The result's URL replays the model's error, and can also fail as any other URL can."""
    reply = refusal.reply
    if reply.status in (401, 403, 429):
        return False
    marked = {"x-fal-error-type", "x-fal-request-timeout-type"} & reply.headers.keys()
    if marked or at(reply.json(), "error_type") or reply.status in (413, 422, 499):
        return True
    return reply.status == 400 and "in progress" not in refusal.message


def _is_a_crash(refusal: Refusal) -> bool:
    return refusal.reply.status == 500 and bool(at(refusal.reply.json(), "detail"))


def _read(call: Call, body: dict[str, Any]) -> Answer | Failure:
    call.receipt.usage = body.get("usage") or call.receipt.usage
    if call.kind == "text":
        if body.get("error") or body.get("partial"):
            return Failure("unavailable", str(body.get("error") or "partial text"), billed="maybe")
        return Answer(texts=["".join(body.get("output") or "")])
    images = body.get("images") or [body.get("image")]
    flags = body.get("has_nsfw_concepts") or []
    flagged = [index for index, flag in enumerate(flags) if flag]  # These come as black pictures.
    kept = [at(image, "url") for index, image in enumerate(images) if index not in flagged]
    if flagged and not kept:
        return Failure("content_policy", "the image was flagged, and blacked out", billed="maybe")
    if flagged:
        call.receipt.warnings.append("an image was flagged by the provider, and left out")
    return Answer(images=[link for link in kept if link], withheld=len(flagged))
