"""Replicate's predictions API."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from urllib.parse import quote

from pydantic import field_validator

from orchestrator.domain.failure import Code, Failure
from orchestrator.domain.generation import MediaKind
from orchestrator.domain.lease import RemoteJob
from orchestrator.providers import media, predictions
from orchestrator.providers.adapter import Pending, Polled
from orchestrator.providers.api import HttpAdapter, Refusal, answer_limit, at
from orchestrator.providers.call import Answer, Call, InputImage
from orchestrator.providers.entries import HttpEntry
from orchestrator.providers.http import seconds
from orchestrator.routing.abilities import Abilities
from orchestrator.routing.snapshot import Member

# Larger inputs are uploaded, or every poll would carry them back.
MAX_INLINE_BYTES = 256_000
_MODEL = re.compile(r"(deployments/)?[\w.-]+/[\w.-]+|([\w.-]+/[\w.-]+:)?[0-9a-f]{64}")


class ReplicateMember(predictions.PredictionMember):
    @field_validator("model")
    @classmethod
    def _names_a_model(cls, model: str) -> str:
        if not _MODEL.fullmatch(model):
            raise ValueError("expected OWNER/NAME, OWNER/NAME:VERSION or deployments/OWNER/NAME")
        return model


class ReplicateEntry(HttpEntry):
    api_version = "v1"
    endpoints = "predictions"

    base_url: str = "https://api.replicate.com/v1"

    def abilities(self, kind: MediaKind, member: ReplicateMember) -> Abilities:
        return member.abilities(kind)


class Replicate(HttpAdapter, Polled):
    entry_type = ReplicateEntry
    member_type = ReplicateMember
    poll_every = 0.25
    polls_per_second = 40  # It allows an account 50.

    def classify(self, status: int, body: Any) -> Code | None:
        said = f"{at(body, 'title')} {at(body, 'detail')}".lower()
        no_such = "invalid version" in said or "version does not exist" in said
        return "model_not_found" if status == 422 and no_such else None

    def named_wait(self, body: Any) -> float | None:
        hint = re.search(r"~(\d+)s", str(at(body, "detail")))
        return seconds(str(at(body, "retry_after"))) or (seconds(hint[1]) if hint else None)

    async def generate(self, call: Call) -> RemoteJob:
        resource, version = _resource_and_version(call.member.model)
        document = await self._schemas.document(call.member.model)
        body = {"input": await predictions.inputs_for(call.member, document).of(call, self._link)}
        path = "predictions" if version else f"{resource}/predictions"
        # With no `Prefer: wait`, so that the id is known at once.
        headers = {"Cancel-After": f"{self.remote_deadline}s"}
        pinned = {"version": version} if version else {}
        reply = await self.buy(call, path, headers=headers, json=body | pinned)
        return RemoteJob(id=reply.json()["id"])

    async def poll(self, call: Call, job: RemoteJob) -> Answer | Failure | Pending:
        prediction = await self.ask_json(_path(job), max_bytes=answer_limit(call))
        if prediction["status"] in predictions.FINAL:
            return predictions.result_of(call, prediction)
        text = predictions.text_of(prediction.get("output")) if call.kind == "text" else ""
        return Pending(predictions.progress_in(prediction.get("logs")), text)

    async def cancel(self, job: RemoteJob) -> bool:
        try:
            await self.tell(f"{_path(job)}/cancel", "POST")
        except Refusal as refusal:
            if refusal.reply.status != 409:  # It has ended already.
                raise
        return True

    async def check(self, members: Sequence[Member]) -> str:
        account = await self.ask_json("account")
        for member in members:
            predictions.inputs_for(member, await self._describe(member.model)).check()
        return f"its key works for {account['username']}, and it has its members' models"

    @cached_property
    def _schemas(self) -> predictions.Schemas:
        return predictions.Schemas(self._describe)

    async def _describe(self, model: str) -> Any:
        resource, version = _resource_and_version(model)
        if resource and version:
            return (await self.ask_json(f"{resource}/versions/{version}")).get("openapi_schema")
        described = await self.ask_json(resource) if resource else None
        return at(described, "latest_version", "openapi_schema")

    async def _link(self, image: InputImage) -> str:
        if len(image.data) <= MAX_INLINE_BYTES:
            return media.data_uri(image)
        uploaded = await self.ask_json("files", "POST", files=[("content", "input", image)])
        return str(uploaded["urls"]["get"])


def _resource_and_version(model: str) -> tuple[str, str]:
    name, _, version = model.partition(":") if "/" in model else ("", "", model)
    return name if not name or name.count("/") == 2 else f"models/{name}", version


def _path(job: RemoteJob) -> str:
    return f"predictions/{quote(job.id, safe='')}"
