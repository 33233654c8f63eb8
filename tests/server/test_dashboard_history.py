"""The counts by the minute, and the charts that are drawn from them."""

from datetime import timedelta

import psycopg
import pytest

from orchestrator.db import charts, upkeep
from orchestrator.server.dashboard.charts import Chart, Series
from orchestrator.server.dashboard.overview import percentile
from tests.support.dashboard import PAIR


@pytest.fixture
def history(client):
    def read(route=None):
        """The periods in which anything was counted."""
        client._backend.run(upkeep.count_minutes())
        periods = client._backend.run(charts.periods(timedelta(minutes=20), 80, route))
        assert len(periods) == 80
        return [p for p in periods if p.queued or p.running or p.succeeded or p.failed]

    return read


@pytest.fixture
def ended(client, sql):
    [now] = sql("SELECT date_trunc('minute', now()) AS minute")

    def add(status, ago, seconds=(1,), route="text"):
        for took in seconds:
            job = client.cancel(client.enqueue("x", route=route).id)
            sql(
                """UPDATE orchestrator.generations SET final_status = %s, finished_at = at,
                          created_at = at - make_interval(secs => %s)
                   FROM (SELECT %s - %s::interval AS at) t
                   WHERE id = %s""",
                *(status, took, now["minute"], ago, job.id),
            )

    return add


def test_ended_jobs_are_counted_once_where_they_ended(history, ended):
    ended("succeeded", "30 h")
    ended("succeeded", "3 h", [1, 2])
    ended("succeeded", "3 h", route="image")
    ended("cancelled", "3 h")
    ended("failed", "0")
    for _ in range(2):
        assert [(p.succeeded, p.failed, p.cancelled) for p in history()] == [(3, 0, 1), (0, 1, 0)]
    assert [p.succeeded for p in history("image")] == [1]


def test_a_late_commit_is_counted(history, ended, sql):
    ended("succeeded", "60 min 1 s")
    ended("succeeded", "65 min")  # Long since counted, so not read again.
    sql("""INSERT INTO orchestrator.minutes (route, minute)
           SELECT 'text', max(finished_at) + interval '1 s' FROM orchestrator.generations""")
    assert [period.succeeded for period in history()] == [1]


def test_latencies_are_within_a_tenth(history, ended):
    ended("succeeded", "2 h", [0, *range(2, 21)])
    ended("failed", "2 h", [5000] * 3)
    [period] = history()
    assert percentile(period.latencies, 0.5) == pytest.approx(10, rel=0.1)
    assert percentile(period.latencies, 0.95) == pytest.approx(19, rel=0.1)
    assert percentile({}, 0.5) is None


def test_the_depth_is_the_most_that_was_seen(history, client, by_hand):
    client.enqueue_many({"prompt": "x", "route": route} for route in ("text", "image") * 2)
    by_hand.claim()
    history()
    client.cancel_many(route="text")
    assert (history()[0].queued, history()[0].running) == (3, 1)


def test_the_last_jobs_of_a_removed_route_are_counted(history, sandbox, client, sql):
    job = client.enqueue("x", route="text")
    history()
    client.cancel(job.id)
    sandbox.apply(PAIR)
    history()
    assert sql("SELECT sum(cancelled) AS n FROM orchestrator.minutes") == [{"n": 1}]


def test_a_count_reads_only_the_latest_jobs_and_forgets_old_minutes(history, ended, sandbox, sql):
    ended("succeeded", "1 h", [1] * 30)
    ended("succeeded", "0")
    history()
    sql("INSERT INTO orchestrator.minutes VALUES ('text', now() - interval '2 days', 1, 1)")
    with psycopg.connect(sandbox.database_url) as connection:
        connection.execute(upkeep.count_minutes().sql)
        [read] = connection.execute("""SELECT seq_tup_read + idx_tup_fetch
            FROM pg_stat_xact_user_tables WHERE relname = 'generations'""").fetchone()
    assert read <= 1
    assert not sql("SELECT FROM orchestrator.minutes WHERE minute < now() - interval '1 day'")


def test_bars_stack_and_lines_leave_gaps():
    series = [Series("A", "a", [1, None, 2, 0]), Series("B", "b", [3, None, None, None])]
    bars = Chart("wxyz", series, "{:g}".format, stacked=True)
    assert bars.ticks() == ["4", "2", "0"]
    assert dict(bars.bars())["b"] == "M3.75 75.00v-75.00h17.50v75.00z"
    assert list(bars.tips())[:2] == ["w\nA: 1\nB: 3", "x"]
    assert [line for _, line, _ in Chart("wxyz", series[:1], str).lines()] == [
        "M0.00 50.00L12.50 50.00L25.00 50.00",
        "M50.00 0.00L62.50 0.00L87.50 100.00L100.00 100.00",
    ]
