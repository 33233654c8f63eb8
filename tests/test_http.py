"""What every kind shares on the wire: waits, size caps, proxies and downloads."""

import asyncio
import base64
import gzip
import os
import tempfile
from contextlib import closing
from email.utils import formatdate
from functools import partial
from pathlib import Path
from time import time

import httpx
import pytest
from PIL import Image

from orchestrator.domain.failure import Failure
from orchestrator.providers.download import is_public
from orchestrator.providers.http import Http, Request
from orchestrator.providers.spool import Spool
from orchestrator.testing import Reply, Simulator
from tests.support.adapters import direct, failure_of
from tests.support.nginx import nginx
from tests.support.samples import encode, enqueue, picture


@pytest.fixture
def generate(simulator):
    return lambda makes="image", **how: direct(simulator, "openai", makes=makes, **how).attempt()


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry-after-ms": "1500", "Retry-After": "9"}, 1.5),
        ({"Retry-After": "9"}, 9),
        *(({"Retry-After": value}, None) for value in ("soon", "nan", "inf", "-1", "0")),
    ],
)
def test_the_named_wait(generate, server, headers, wait):
    server.always(Reply.error(429, headers=headers))
    assert failure_of(generate).wait == wait


def test_a_wait_named_as_a_date(generate, server):
    server.always(Reply.error(429, headers={"Retry-After": formatdate(time() + 500, usegmt=True)}))
    assert failure_of(generate).wait == pytest.approx(500, abs=60)


def test_only_an_encoding_that_inflates_within_bounds_is_read(generate, server):
    once = gzip.compress(b'{"choices": [{"message": {"content": "zipped"}}]}')
    server.script(
        Reply(body=once, headers={"Content-Encoding": "gzip"}),
        Reply(body=gzip.compress(once), headers={"Content-Encoding": "gzip, gzip"}),
    )
    assert generate("text").texts == ["zipped"]
    assert "encoding" in failure_of(generate, "text").message


def test_an_oversized_answer_is_refused(generate, server):
    server.script(Reply(text="x" * 17_000_000), Reply(events=["x" * 65_000_000]))
    failure = failure_of(generate, "text", entry="stream = false")
    assert failure.message == "the answer is larger than 16 MB"
    assert failure_of(generate, "text").message == "the answer is larger than 64 MB"


def test_the_environments_proxy_is_used_unless_excepted(generate, server, simulator, monkeypatch):
    with Simulator() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        generate()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        generate()
        assert (len(proxy.provider("p").calls), len(server.calls)) == (1, 1)


class TestLinks:
    """A second server on loopback stands for a private address that is not the provider's."""

    @pytest.fixture
    def files(self):
        with Simulator() as other:
            other.provider("files").intercept = lambda call: Reply(body=picture())
            yield other.provider("files")

    @pytest.fixture
    def allowed(self, files):
        return f"download_hosts = ['{files.base_url.split('/')[2]}']"

    def link_to(self, server, url):
        server.script(Reply(json={"data": [{"url": url}]}))

    @pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"])
    def test_a_private_address_is_not_fetched(self, generate, server, files, host):
        self.link_to(server, files.base_url.replace("127.0.0.1", host) + "/a.png?sig=abc")
        failure = failure_of(generate)
        assert "download_hosts" in failure.message
        assert "sig=" not in failure.message
        assert files.other_calls == []

    def test_nor_is_it_after_a_redirect(self, generate, server, files):
        self.link_to(server, f"{server.base_url}/a.png")
        server.intercept = lambda _: Reply.error(302, headers={"Location": files.base_url + "/a"})
        assert "download_hosts" in failure_of(generate).message
        assert files.other_calls == []

    def test_only_http_is_fetched(self, generate, server, tmp_path):
        (tmp_path / "a.png").write_bytes(picture())
        self.link_to(server, (tmp_path / "a.png").as_uri())
        assert failure_of(generate).message == "the image link is not an HTTP URL"

    def test_a_failed_download_is_repeated_alone_with_no_key(
        self, generate, server, files, allowed
    ):
        self.link_to(server, f"{files.base_url}/a.png")
        answers = [Reply.error(503), Reply(body=picture(), hang_up="midway"), Reply(body=picture())]
        files.intercept = lambda call: answers.pop(0)
        assert generate(key="k-123", entry=allowed).images == [picture()]
        assert (len(server.calls), len(files.other_calls)) == (1, 3)
        assert not any("k-123" in str(call.headers) for call in files.other_calls)

    def test_an_expired_link_is_a_lost_answer(self, generate, server, files, allowed):
        self.link_to(server, f"{files.base_url}/a.png")
        files.intercept = lambda call: Reply.error(403)
        assert failure_of(generate, entry=allowed).lost

    def test_a_download_has_a_size_cap(self, generate, server, files, allowed):
        self.link_to(server, f"{files.base_url}/a.png")
        files.intercept = lambda call: Reply(body=bytes(50_000_001))
        assert failure_of(generate, entry=allowed).message == "the answer is larger than 50 MB"

    def test_a_public_host_is_reached_at_the_checked_address(
        self, generate, server, files, monkeypatch
    ):
        monkeypatch.setattr("orchestrator.providers.download.is_public", lambda address: True)
        self.link_to(server, files.base_url.replace("127.0.0.1", "localhost") + "/a.png")
        assert generate().images == [picture()]
        assert files.other_calls[0].headers["Host"].startswith("localhost:")


def test_which_addresses_are_public():
    private = ["10.0.0.1", "100.64.0.1", "169.254.0.1", "0.0.0.0", "224.0.0.1", "::1", "fd00::1"]
    disguised = ["::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::a00:1"]
    public = ["93.184.215.14", "2606:2800::1", "64:ff9b::5db8:d70e"]
    assert list(filter(is_public, private + disguised + public)) == public


class TestMemory:
    def test_answers_and_images_that_wait_on_disk_come_back_whole(self, sandbox, monkeypatch):
        monkeypatch.setattr("orchestrator.providers.http.MOST_ARRIVING_BYTES", -1)
        monkeypatch.setattr("orchestrator.worker.waiting_room.MOST_BYTES", 1)
        files, make = [], tempfile.TemporaryFile
        monkeypatch.setattr(
            tempfile, "TemporaryFile", lambda **o: files.append(make(**o)) or files[-1]
        )
        made = {f"job {n}": [noise(), picture()] for n in range(8)}
        sandbox.provider.always(lambda call: Reply(images=made[call.prompt]))
        ids = enqueue(sandbox.client, 8, route="image", n=2)
        sandbox.drain()
        stored = {
            j.prompt: list(map(sandbox.client.read, j.outputs))
            for j in sandbox.client.wait_many(ids)
        }
        assert stored == made
        assert len(files) > 8 and all(file.closed for file in files)

    @pytest.mark.skipif(not Path("/dev/full").exists(), reason="it stands for a full disk")
    def test_a_full_disk_loses_nothing(self, monkeypatch):
        monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, "/dev/full", "w+b"))
        with closing(Spool()) as spool:
            for chunk in (b"one", b"two"):
                spool.add(chunk)
                spool.spill()
            assert spool.read() == b"onetwo"


def noise():
    return encode(Image.frombytes("RGB", (400, 400), os.urandom(480_000)))


def test_https_needs_a_certificate_that_is_trusted_and_names_the_host(
    simulator, tmp_path, monkeypatch
):
    async def status(port, name=None):
        http, url = Http(), httpx.URL(f"https://127.0.0.1:{port}/p/v1/models")
        try:
            return (await http.send(Request("GET", url, {}, server_name=name), 30, 10_000)).status
        except Failure as failure:
            return failure.code, failure.lost
        finally:
            await http.close()

    simulator.provider("p")
    with nginx(tmp_path, [httpx.URL(simulator.url).port] * 2) as (port, certificate):
        assert asyncio.run(status(port)) == ("unavailable", False)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert asyncio.run(status(port)) == 200
        assert asyncio.run(status(port, "another.invalid")) == ("unavailable", False)


def test_odd_bytes_in_headers_and_in_a_proxys_password(monkeypatch):
    heard = []

    async def answer(reader, writer):
        heard.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(
            b"HTTP/1.1 302 Found\r\nLocation: /caf\xe9\r\nA: 1\r\nA: 2\r\nContent-Length: 0\r\n\r\n"
        )
        writer.close()

    async def ask():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as proxy:
            address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
            monkeypatch.setenv("http_proxy", f"http://ann:p%E2%82%ACss@{address}")
            http = Http()
            reply = await http.send(Request("GET", httpx.URL(f"http://{address}/"), {}), 30, 100)
            await http.close()
            return reply.headers

    headers = asyncio.run(ask())
    assert (headers["location"], headers["a"]) == ("/café", "1, 2")
    assert base64.b64encode("ann:p€ss".encode()) in heard[0]
