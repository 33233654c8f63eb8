"""One attempt's objects in the store: the inputs that it reads, and the outputs that it leaves."""

import asyncio

from orchestrator.domain.errors import StorageError
from orchestrator.domain.failure import Failure
from orchestrator.domain.generation import Output
from orchestrator.domain.lease import Lease, Work
from orchestrator.providers import media
from orchestrator.providers.call import InputImage
from orchestrator.storage import keys
from orchestrator.storage.images import BadImage
from orchestrator.storage.store import ObjectMissing
from orchestrator.worker.objects import Objects, Upload


class AttemptFiles:
    """Keys are derived, never read from the row, so a job reaches only its own objects."""

    def __init__(self, lease: Lease, objects: Objects) -> None:
        # Uploads are repeated for as long as this holds.
        self.wanted = True
        self._lease = lease
        self._objects = objects
        self._uploaded: list[str] = []

    async def inputs(self, work: Work) -> list[InputImage]:
        inputs = []
        for number, info in enumerate(work.inputs, 1):
            key = keys.input_key(work.owner, self._lease.id, number, info.mime_type)
            image = InputImage(await self._read(key), info.mime_type, info.width, info.height)
            inputs.append(await asyncio.to_thread(media.still_and_upright, image))
        return inputs

    async def mask(self, work: Work) -> bytes | None:
        return await self._read(keys.mask_key(work.owner, self._lease.id)) if work.mask else None

    async def store(self, work: Work, images: list[bytes], warnings: list[str]) -> list[Output]:
        """Decode, thumbnail and upload. An image that does not decode adds a warning."""
        if not images:
            return []
        async with self._objects.waiting_room.turn(images):
            return await self._store(work, images, warnings)

    async def delete_outputs(self) -> None:
        await self._objects.delete(self._uploaded)

    async def _store(self, work: Work, images: list[bytes], warnings: list[str]) -> list[Output]:
        lease = self._lease
        outputs: list[Output] = []
        uploads: list[Upload] = []
        for data in images:
            try:
                info, thumbnail = await self._objects.decode(data)
            except BadImage as problem:
                warnings.append(f"an image from the provider {problem}")
                continue
            key, thumbnail_key = keys.output_keys(
                work.owner, lease.id, lease.token, lease.attempt, len(outputs) + 1, info.mime_type
            )
            outputs.append(Output(kind="image", key=key, thumbnail_key=thumbnail_key, **vars(info)))
            uploads += [
                Upload(key, data, info.mime_type),
                Upload(thumbnail_key, thumbnail, "image/webp"),
            ]
        if not outputs:
            raise Failure("bad_output", warnings[-1], billed="maybe")
        # Never interrupted: a thread that is still uploading could outlast the clean-up.
        await asyncio.gather(*map(self._upload, uploads))
        return outputs

    async def _upload(self, upload: Upload) -> None:
        self._uploaded.append(upload.key)
        await self._objects.put(self._lease.id, upload, lambda: self.wanted)

    async def _read(self, key: str) -> bytes:
        try:
            return await self._objects.get(self._lease.id, key)
        except ObjectMissing:
            raise Failure("invalid_request", f"the input {key} is missing from the store") from None
        except StorageError as error:
            raise Failure("internal", f"the input {key} cannot be read: {error}") from None
