"""Headers, data URLs, messages and images: a value comes back, or our own error."""

import asyncio
import json
import struct
import time
import zlib
from base64 import b64encode, encodebytes
from contextlib import closing
from email.utils import formatdate
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from pydantic import TypeAdapter, ValidationError

from orchestrator.domain.errors import ConfigError
from orchestrator.domain.failure import Failure
from orchestrator.providers import http, media
from orchestrator.providers.remote import wire
from orchestrator.providers.remote.channel import CHUNK, Channel
from orchestrator.providers.secrets import Scrubber
from orchestrator.providers.tokens import read_tokens
from orchestrator.routing import signing
from orchestrator.server import bodies, generations
from orchestrator.server.errors import HttpError
from orchestrator.server.resumption import Resumption
from orchestrator.storage import images
from orchestrator.storage.quick_png import QuickPng
from tests.properties.texts import JSON, TEXT, damaged, made_of, value_or
from tests.support.samples import encode, picture

DATES = (
    "Sun, 06 Nov 2094 08:49:37 GMT",
    "Sunday, 06-Nov-64 08:49:37 +0100",
    "Sun Nov  6 08:49:37 2094",
)


@given(damaged("30", "1.5e3", *DATES))
@example("Sun, 06 Nov 99999999999 08:49:37 GMT")
def test_any_retry_after(text):
    wait = http.seconds(text)
    assert wait is None or 0 < wait < float("inf")


@pytest.fixture
def east_of_greenwich(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "TEST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    "write",
    [formatdate, lambda at: formatdate(at, usegmt=True), lambda at: time.asctime(time.gmtime(at))],
)
def test_a_date_to_retry_after_is_in_utc(east_of_greenwich, write):
    assert http.seconds(write(time.time() + 86_400)) == pytest.approx(86_400, abs=600)


def waited_for(prefer):
    """The seconds for which the service would hold its answer."""

    async def unless_gone(seconds):
        return seconds

    client = SimpleNamespace(wait=lambda job_id, seconds: seconds)
    caller = SimpleNamespace(client=client, unless_gone=unless_gone)
    job = SimpleNamespace(id="job", finished=False)
    answer = asyncio.run(generations._awaited(caller, job, prefer))
    return None if answer is job else answer


@given(
    st.integers(0, 10**6),
    st.sampled_from(["wait=%d", 'WAIT = "%d"', "wait=%d; unit=s"]),
    st.lists(st.sampled_from(["respond-async", "nowait=7", "waiting", "a; wait=7"]), max_size=3),
    st.integers(0, 3),
)
def test_a_wait_is_found_among_other_preferences(seconds, form, others, place):
    assert waited_for(", ".join(others)) is None
    others.insert(place, form % seconds)
    assert waited_for(", ".join(others)) == min(seconds, 600)


@given(damaged("wait=60", 'a, wait="1.5";b'))
def test_any_prefer(text):
    assert 0 <= (waited_for(text) or 0) <= 600


@given(damaged("1-0.5.f7d18982-1.20.0", "end", "7"))
def test_any_last_event_id(text):
    if value_or(HttpError, Resumption, text):
        assert text in ("", "end") or set(text) <= set("0123456789abcdef.-")


IMAGE_FIELD = TypeAdapter(bodies.Image)


@given(st.binary(max_size=200), st.sampled_from(["", "data:image/png;base64,"]), st.booleans())
def test_base64_is_read_bare_or_in_a_data_url(data, prefix, wrapped):
    text = prefix + (encodebytes if wrapped else b64encode)(data).decode()
    assert IMAGE_FIELD.validate_python(text) == media.from_base64(text) == data
    assert media.from_base64(text.rstrip("=\n")) == data


@given(damaged("data:image/png;base64,aGVsbG8=", "aGVsbG8h"))
def test_any_data_url(text):
    assert isinstance(value_or(ValidationError, IMAGE_FIELD.validate_python, text), bytes | None)
    assert isinstance(value_or(Failure, media.from_base64, text), bytes | None)


@given(st.binary(min_size=24, max_size=64), damaged("whsec_" + "QUJD" * 8))
def test_a_webhooks_secret(key, text):
    assert signing.read_keys("S", {"S": "whsec_" + b64encode(key).decode()}) == [key]
    assert all(
        len(k) >= 24 for k in value_or(ConfigError, signing.read_keys, "S", {"S": text}) or ()
    )


FIGURES = st.integers(0, 99) | st.integers() | st.floats() | st.sampled_from([None, True, "7", [7]])
COUNTS = st.sampled_from(
    [
        *("input_tokens", "output_tokens", "total_tokens", "cached_tokens"),
        *("cache_read_input_tokens", "cachedContentTokenCount", "prompt_tokens_details"),
    ]
)


@given(
    st.dictionaries(COUNTS, FIGURES | st.dictionaries(COUNTS, FIGURES, max_size=2), max_size=4),
    st.booleans(),
)
def test_any_usage_gives_counts_that_can_be_priced_and_stored(usage, failed):
    if tokens := read_tokens(usage, failed=failed):
        assert all(type(count) is int and 0 <= count < 2**63 for count in tokens)
        assert tokens.cached <= tokens.input


@given(st.text("ab/:=", min_size=12, max_size=16), st.data())
def test_a_stream_that_is_cut_anywhere_shows_no_spelling_of_any_key(key, data):
    spellings = [
        key,
        quote(key, safe=""),
        key.replace("/", r"\/"),
        b64encode(key.encode()).decode(),
    ]
    text = data.draw(made_of(*spellings, key[:7], key[7:], "\udc00")) + "."
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    scrubber, shown, held = Scrubber(key), "", ""
    for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
        ready, held = scrubber.split_stream(held + text[start:end])
        shown += ready
    assert not any(spelling in shown for spelling in spellings)
    assert shown == scrubber.output(text) and b"\0" not in shown.encode()


class Frames:
    """Both ends of a socket."""

    def __init__(self, frames=()):
        self.frames = list(frames)

    async def send(self, frame):
        self.frames.append(frame)

    async def receive(self):
        if not self.frames:
            raise wire.Closed(wire.Close.GOODBYE, "no more")
        return self.frames.pop(0)


async def heard(channel):
    message = await channel.receive()
    return message, await channel.blobs(getattr(message, "sizes", ()), lambda: None)


@given(
    st.lists(st.sampled_from([0, 1, 999, CHUNK - 1, CHUNK, CHUNK + 1]), min_size=1, max_size=4),
    TEXT,
)
def test_a_peers_result_arrives_as_it_was_sent(sizes, warning):
    sent = wire.Result(id="job", sizes=sizes, warnings=[warning])
    blobs = [bytes([number]) * size for number, size in enumerate(sizes)]

    async def there_and_back():
        channel = Channel(Frames(), wire.FROM_PEER)
        channel.send(sent, blobs)
        await channel._write_next()
        return await heard(channel)

    assert asyncio.run(there_and_back()) == (sent, blobs)


MESSAGES = (
    {"type": "hello", "version": 1, "session": "s" * 16, "name": "n", "model": "m", "slots": 1},
    {"type": "result", "id": "job", "sizes": [3, 2]},
    {"type": "text", "id": "job", "text": "a", "index": 0},
    {"type": "failed", "id": "job", "code": "declined", "message": ""},
)
CHANGED = st.sampled_from(MESSAGES).flatmap(
    lambda sound: st.dictionaries(st.sampled_from(list(sound)), JSON, max_size=1).map(
        lambda change: json.dumps(sound | change)
    )
)


@given(CHANGED | damaged(*map(json.dumps, MESSAGES)), st.lists(st.binary(max_size=4) | TEXT))
def test_any_frames_from_a_peer(first, others):
    async def listen():
        # A WebSocket carries only valid UTF-8.
        frames = Frames([first.encode(errors="replace").decode(), *others])
        return await heard(Channel(frames, wire.FROM_PEER))

    try:
        message, blobs = asyncio.run(listen())
    except wire.Closed as closed:
        assert closed.code in (wire.Close.MALFORMED, wire.Close.GOODBYE)
    else:
        assert list(map(len, blobs)) == getattr(message, "sizes", [])


@given(
    st.sampled_from([picture(format=name) for name in ("PNG", "JPEG", "WEBP", "GIF")]),
    st.dictionaries(st.integers(0, 200), st.integers(0, 255), max_size=3),
    st.none() | st.integers(0, 200),
)
def test_any_damage_to_an_image(sound, changes, cut):
    data = bytes(changes.get(place, byte) for place, byte in enumerate(sound))[:cut]
    if decoded := value_or(images.BadImage, images.decode, data):
        info, thumbnail = decoded
        assert 0 < info.width * info.height <= 80_000_000
        assert images.identify(thumbnail).width <= images.THUMBNAIL_EDGE


@pytest.fixture(scope="module")
def quick():
    with closing(QuickPng()) as quick:
        yield quick


NOISE = encode(Image.merge("RGB", [Image.effect_noise((300, 300), 60) for _ in "RGB"]))


@settings(max_examples=settings.default.max_examples // 4)
@given(
    st.sampled_from([300, 300, 0, 225, 299, 301, 900]),
    st.sampled_from([300, 300, 0, 1, 299, 301]),
    st.sampled_from([b"\x08\x02\0\0\0", b"\x08\x06\0\0\0", b"\x08\x02\0\0\x01"]),
)
@example(300, 300, NOISE[24:29])
def test_the_quick_decoder_agrees_with_libvips_on_any_header(quick, width, height, form):
    header = b"IHDR" + struct.pack(">II", width, height) + form
    data = NOISE[:12] + header + struct.pack(">I", zlib.crc32(header)) + NOISE[33:]
    quickly, slowly = (value_or(images.BadImage, images.decode, data, q) for q in (quick, None))
    assert (quickly and quickly[0]) == (slowly and slowly[0])
    assert data != NOISE or quick.shrink(data, 256) is not None
