"""Fetches a URL that a provider returned. It gets no credentials and no way into our network."""

import asyncio
import ipaddress
import socket
import time
from collections.abc import Collection

import httpx

from orchestrator.domain.failure import Failure
from orchestrator.domain.request import MAX_IMAGE_BYTES
from orchestrator.providers.http import HEADERS, Http, Reply, Request

MAX_REDIRECTS = 5
# The image is paid for, so a failed download is tried again for about as long as links last.
PATIENCE = 600.0
# A link that is refused this often has expired; at first, a CDN may not have the file yet.
MAX_REFUSALS = 3
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


async def download(http: Http, url: str, trusted: Collection[str], timeout: float) -> bytes:
    """`trusted` holds each HOST:PORT that may be fetched from though its address is not public."""
    give_up_at = time.monotonic() + PATIENCE
    delay, refusals = 0.25, 0
    while True:
        try:
            reply = await _follow(http, url, trusted, timeout)
        except Failure as failure:
            if failure.code == "bad_output" and not failure.lost:
                raise
            cause = failure.message
        else:
            if reply.ok:
                return reply.body
            cause = f"HTTP {reply.status}"
            refusals += reply.status < 500 and reply.status not in (408, 429)
        if refusals >= MAX_REFUSALS or time.monotonic() > give_up_at:
            raise Failure("bad_output", f"the image could not be downloaded: {cause}", lost=True)
        await asyncio.sleep(delay)
        delay = min(delay * 2, 15)


def host_and_port(url: httpx.URL) -> str:
    host = f"[{url.host}]" if ":" in url.host else url.host
    return f"{host}:{_port(url)}"


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        # These forms carry an IPv4 address, and reach it.
        nat64 = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else None
        ip = ip.ipv4_mapped or ip.sixtofour or nat64 or ip
    return ip.is_global and not ip.is_multicast and not ip.is_reserved


async def _follow(http: Http, link: str, trusted: Collection[str], timeout: float) -> Reply:
    url = httpx.URL()
    for _ in range(MAX_REDIRECTS + 1):
        try:
            url = url.join(link)
        except (httpx.InvalidURL, ValueError):
            raise _refused("is not a URL") from None
        reply = await _get(http, url, trusted, timeout)
        if reply.status not in (301, 302, 303, 307, 308) or "location" not in reply.headers:
            return reply
        link = reply.headers["location"]
    raise _refused("redirects too often")


async def _get(http: Http, url: httpx.URL, trusted: Collection[str], timeout: float) -> Reply:
    if url.scheme not in ("http", "https") or not url.host or not 0 < _port(url) < 65536:
        raise _refused("is not an HTTP URL")
    url = url.copy_with(userinfo=b"", fragment=None)
    if host_and_port(url) in trusted:
        return await http.send(Request("GET", url, HEADERS), timeout, MAX_IMAGE_BYTES)
    *others, last = await _public_addresses(url)
    for address in others:
        try:
            return await http.send(pinned_request(url, address), timeout, MAX_IMAGE_BYTES)
        except Failure as failure:
            if failure.code != "unavailable":
                raise
    return await http.send(pinned_request(url, last), timeout, MAX_IMAGE_BYTES)


def pinned_request(url: httpx.URL, address: str) -> Request:
    """Connects to the very address that was checked, since a second look-up could differ."""
    return Request(
        "GET",
        url.copy_with(host=address),
        headers=HEADERS | {"Host": url.netloc.decode()},
        server_name=url.raw_host.decode() if url.scheme == "https" else None,
    )


async def _public_addresses(url: httpx.URL) -> list[str]:
    loop = asyncio.get_running_loop()
    try:
        found = await loop.getaddrinfo(url.raw_host, _port(url), type=socket.SOCK_STREAM)
    except OSError:
        raise Failure("unavailable", f"cannot resolve {url.host}") from None
    addresses = [str(entry[4][0]) for entry in found]
    if not all(map(is_public, addresses)):
        raise _refused(
            f"is not at a public address; to allow it, add {host_and_port(url)!r} "
            "to the provider's download_hosts"
        )
    return addresses


def _port(url: httpx.URL) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _refused(why: str) -> Failure:
    # Never the link itself, whose query is often a credential.
    return Failure("bad_output", f"the image link {why}", billed="yes")
