"""Peers, nginx with TLS, two servers and a bucket."""

import signal
from collections import Counter
from urllib.parse import urlsplit

import pytest

from tests.support.nginx import nginx
from tests.support.processes import until
from tests.support.samples import enqueue

PAINTER = "tests.peers.painter:Painter"


@pytest.fixture
def sandbox(s3_sandbox):
    return s3_sandbox


def test_300_jobs_outlast_a_killed_peer_a_frozen_one_and_restarts(
    pool, client, cli, bucket, tmp_path
):
    pool.apply("grace = 5", kind="image")
    servers = {urlsplit(url).port: process for process, url in (cli.serve(), cli.serve())}
    with nginx(tmp_path, servers) as (port, certificate):
        options = {
            "url": f"wss://127.0.0.1:{port}",
            "model": PAINTER,
            "SSL_CERT_FILE": str(certificate),
        }
        killed, frozen, steady = (
            pool.connect("--max-batch", 2, "--device", "cpu", **options) for _ in range(3)
        )
        for peer in (killed, frozen, steady):
            peer.wait_for("taking jobs")
        ids = enqueue(client, 300)
        stops = {60: signal.SIGTERM, 120: signal.SIGKILL}
        for count, _ in enumerate(client.as_completed(ids, 150), 1):
            if count == 20:
                killed.signal(signal.SIGKILL)
                frozen.signal(signal.SIGSTOP)
            elif count in stops:
                for at, server in servers.items():
                    server.signal(stops[count])
                    server.exit_code()
                    servers[at], _ = cli.serve("--port", at)
            elif count == 280:
                frozen.signal(signal.SIGCONT)
        frozen.wait_for('"connected"', count=2)

    jobs = client.wait_many(ids)
    assert [[output.width for output in job.outputs] for job in jobs] == [
        [n + 1] for n in range(300)
    ]
    named = {
        f"app/{key}" for job in jobs for key in (job.outputs[0].key, job.outputs[0].thumbnail_key)
    }
    until(lambda: {each.key for each in bucket.objects.filter(Prefix="app/outputs")} == named)
    lost = Counter(a.worker for job in jobs for a in job.attempts if a.outcome != "succeeded")
    assert lost and not any(f"-{steady.popen.pid} " in worker for worker in lost)


def test_a_certificate_that_is_not_trusted_gets_no_key(pool, cli, tmp_path):
    with nginx(tmp_path, [urlsplit(pool.url).port] * 2) as (port, _):
        pool.connect(url=f"wss://127.0.0.1:{port}").wait_for("connecting again", "certificate")
