"""What attempts cost, the usage report, and estimates."""

import csv
import io
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from orchestrator import ConfigError, InvalidRequest
from orchestrator.providers.tokens import read_tokens
from orchestrator.testing import Reply
from tests.support.samples import enqueue, picture, routes, run

BY_TOKEN = "cost_per_million_tokens = { input = 0.15, output = 0.60 }, max_tokens = 100"


def chat(text="hello", ended="stop", **usage):
    choices = [{"index": 0, "message": {"content": text}, "finish_reason": ended}]
    return Reply(json={"choices": choices, "usage": usage or None})


def costs(job):
    return [(attempt.cost, attempt.cost_status) for attempt in job.attempts]


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_tokens": 9, "completion_tokens": 4, "total_tokens": 13}, (9, 4, 0, 0)),
        ({"prompt_tokens": 9, "completion_tokens": 4, "total_tokens": 50}, (9, 41, 0, 0)),
        (
            {
                "prompt_tokens": 9,
                "completion_tokens": 4,
                "prompt_tokens_details": {"cached_tokens": 5},
            },
            (9, 4, 5, 0),
        ),
        (
            {"input_tokens": 2, "output_tokens": 4}
            | {"cache_read_input_tokens": 5, "cache_creation_input_tokens": 1},
            (8, 4, 5, 1),
        ),
        (
            {"promptTokenCount": 9, "candidatesTokenCount": 4, "thoughtsTokenCount": 7},
            (9, 11, 0, 0),
        ),
        ({"input_token_count": 9, "output_token_count": 4, "predict_time": 0.2}, (9, 4, 0, 0)),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
        ({"prompt_tokens": 9}, None),
        ({"prompt_tokens": "9", "completion_tokens": -4, "total_tokens": 1e300}, None),
        (None, None),
    ],
)
def test_tokens_are_read_from_each_vendors_usage(usage, expected):
    assert read_tokens(usage) == expected


@pytest.mark.parametrize("kind", ["openai", "anthropic", "gemini"])
def test_a_streamed_text_is_priced_by_its_tokens(sandbox, kind):
    sandbox.apply(routes(f"a, {BY_TOKEN}", a=f"kind = '{kind}'"))
    [attempt] = run(sandbox, n=2).attempts
    assert attempt.input_tokens > 0 < attempt.output_tokens
    expected = Decimal(attempt.input_tokens * 15 + attempt.output_tokens * 60) / 10**8
    assert (attempt.cost, attempt.cost_status) == (expected, "known")


CACHED = {"prompt_tokens_details": {"cached_tokens": 400}}
COUNTED = {"prompt_tokens": 1000, "completion_tokens": 10}


@pytest.mark.parametrize(
    ("price", "reply", "expected"),
    [
        ("cost = 0.1", chat(), ("0.1", "known")),
        ("cost = 0", chat(), ("0", "known")),
        ("weight = 1", chat(**COUNTED), (None, "unpriced")),
        (BY_TOKEN, chat(**COUNTED), ("0.000156", "known")),
        (f"{BY_TOKEN}, cost = 0.005", chat(**COUNTED), ("0.005156", "known")),
        (BY_TOKEN, chat(**COUNTED, **CACHED), ("0.000156", "estimated")),
        (
            "cost_per_million_tokens = { input = 1, output = 2, cached_input = 0.5 }",
            chat(**COUNTED, **CACHED),
            ("0.00082", "known"),
        ),
        (BY_TOKEN, chat("x" * 30), ("0.0000063", "estimated")),
        ("cost = 0.1", Reply.error(400), ("0", "known")),
        ("weight = 1", Reply.error(400), ("0", "known")),
        ("cost = 0.1", Reply(hang_up="before"), ("0.1", "possibly_billed")),
        ("weight = 1", Reply(hang_up="before"), (None, "unpriced")),
        (BY_TOKEN, Reply(hang_up="midway"), ("0.00007755", "possibly_billed")),
        (BY_TOKEN, chat(ended="content_filter", **COUNTED), ("0.000156", "possibly_billed")),
        (
            BY_TOKEN,
            chat(ended="content_filter", prompt_tokens=1000),
            ("0.00015", "possibly_billed"),
        ),
    ],
)
def test_an_attempt_records_its_cost_and_how_sure_that_is(sandbox, price, reply, expected):
    sandbox.apply(routes(f"a, {price}", route="max_failover = 0"))
    sandbox.simulator.provider("a").always(reply)
    cost, status = expected[0] and Decimal(expected[0]), expected[1]
    assert costs(run(sandbox)) == [(cost, status)]
    for row in sandbox.client.usage():
        assert (row.cost, getattr(row, status)) == ((0, 1) if cost is None else (cost, cost))


@pytest.mark.parametrize(
    ("second", "expected"),
    [(Reply.error(400), (Decimal(1), "known")), (Reply(hang_up="before"), (2, "estimated"))],
)
def test_a_call_that_failed_beside_a_success_counts_if_it_may_be_billed(sandbox, second, expected):
    sandbox.apply(routes("a, cost = 1", a="max_concurrency = 1"))
    sandbox.simulator.provider("a").script(Reply(), second)
    assert costs(run(sandbox, n=2)) == [expected]


def test_a_refusal_beside_a_lost_call_does_not_make_the_attempt_free(sandbox):
    sandbox.apply(routes("a, cost = 1"))
    refusal = Reply.error(400, "content_policy_violation")
    sandbox.simulator.provider("a").script(Reply(hang_up="before"), refusal)
    assert costs(run(sandbox, n=2)) == [(2, "possibly_billed")]


def test_one_call_without_usage_makes_the_whole_an_estimate(sandbox):
    sandbox.apply(routes(f"a, {BY_TOKEN}"))
    sandbox.simulator.provider("a").script(chat(**COUNTED), chat())
    assert run(sandbox, n=2).attempts[0].cost_status == "estimated"


def test_a_thousand_small_costs_add_up_exactly(sandbox, client):
    sandbox.apply(routes("a, cost = 0.0000001"))
    enqueue(client, 1000)
    sandbox.drain()
    [row] = client.usage()
    assert (row.attempts, row.outputs, row.cost) == (1000, 1000, Decimal("0.0001"))
    assert '"cost":"0.0000001"' in client.list()[0].model_dump_json()


@pytest.mark.parametrize(
    ("price", "cause"),
    [
        ("cost = -1", "greater than or equal to 0"),
        ("cost = nan", "finite"),
        ("cost_per_million_tokens = 3", "expected a table"),
        ("cost_per_million_tokens = { input = 1 }", "output is missing"),
        ("cost_per_million_tokens = { input = 1, ouput = 2 }", "did you mean 'output'"),
    ],
)
def test_a_bad_price_is_refused(sandbox, price, cause):
    with pytest.raises(ConfigError, match=cause):
        sandbox.apply(routes(f"a, {price}"))


@pytest.fixture
def spent(sandbox, client, sql):
    """Yesterday and today: `u` at a, and `=v` at a and at the unpriced b."""
    sandbox.apply(routes("a, cost = 0.25, lacks = ['seed']", "b, tier = 1"))
    enqueue(client, 2, owner="u")
    sandbox.drain()
    sql("UPDATE orchestrator.ledger SET day = day - 1")
    enqueue(client, 1, owner="u")
    enqueue(client, 3, owner="=v")
    enqueue(client, 1, owner="=v", seed=1)
    sandbox.drain()
    today = datetime.now(UTC).date()
    return today - timedelta(1), today


def test_usage_is_grouped_and_filtered(client, sql, spent):
    yesterday, today = spent

    def rows(**options):
        return [(r.day, r.owner, r.provider, r.cost, r.unpriced) for r in client.usage(**options)]

    assert rows() == [
        (today, "=v", "a", 0.75, 0),
        (today, "u", "a", 0.25, 0),
        (today, "=v", "b", 0, 1),
        (yesterday, "u", "a", 0.5, 0),
    ]
    assert rows(by="provider") == [(None, None, "a", 1.5, 0), (None, None, "b", 0, 1)]
    assert rows(by=["day"], owner="u") == [
        (today, None, None, 0.25, 0),
        (yesterday, None, None, 0.5, 0),
    ]
    assert rows(by=["owner"], until=yesterday) == [(None, "u", None, 0.5, 0)]
    assert rows(by=(), since=today, provider="a") == [(None, None, None, 1, 0)]
    assert (rows(limit=1), rows(owner="nobody", by=())) == (rows()[:1], [])
    assert sql("SELECT sum(cost) FROM orchestrator.usage") == [{"sum": 1.5}]
    typos = {"provider": ""}, {"provider": "c"}
    for bad in (
        *typos,
        {"owner": None},
        {"by": ["model"]},
        {"since": datetime.now(UTC)},
        {"limit": 0},
    ):
        with pytest.raises(InvalidRequest):
            client.usage(**bad)


def test_usage_prints_a_table_json_or_csv(cli, spent):
    yesterday, today = spent
    table = cli("usage", "--limit", 2)
    assert [line.split()[:3] for line in table.stdout.splitlines()[1:3]] == [
        [str(today), owner, "a"] for owner in ("=v", "u")
    ]
    assert table.stdout.endswith(": $1.50, plus 1 attempt of unknown price.\n")
    assert "the first 2 rows" in table.stderr
    report = cli.json("usage", "--by", "Owner", "--until", f"{yesterday:%d %b %Y}")
    assert [(row["owner"], row["cost"]) for row in report["rows"]] == [("u", "0.50")]
    assert report["total"]["attempts"] == 2
    assert [row["cost"] for row in cli.json("usage")["rows"]] == ["0.75", "0.25", "0.00", "0.50"]
    rows = list(csv.DictReader(io.StringIO(cli("usage", "--csv", "--since", "today").stdout)))
    assert [(row["owner"], row["cost"], row["unpriced"]) for row in rows] == [
        ("'=v", "0.75", "0"),
        ("u", "0.25", "0"),
        ("'=v", "0.00", "1"),
    ]
    assert cli.json("usage", "--since", "2d")["since"] == str(yesterday)
    assert "out of range" in cli("usage", "--until", "0001-01-02", code=2).stderr
    assert "is after" in cli("usage", "--since", "2999-01-01", code=2).stderr


def test_a_dry_run_gives_the_count_and_the_range_and_changes_nothing(sandbox, client, cli):
    members = "a, cost = 0.01", "b, cost = 0.04, tier = 1, supports = ['seed']"
    sandbox.apply(routes(*members, kind="image"))
    client.enqueue("old", key="1")
    (cli.cwd / "in.png").write_bytes(picture())
    table = "key,prompt,n,seed,input\n1,old,,,\n2,x,3,,in.png\n3,x,,7,\n3,x,,7,\n"
    (cli.cwd / "jobs.csv").write_text(table)
    shown = cli("enqueue", "--file", "jobs.csv", "--dry-run", "--out", "o").stdout
    assert shown == "2 jobs (2 more are repeats). Cost: $0.07 to $0.16.\n"
    assert cli.json("enqueue", "x", "--dry-run") == {
        "jobs": 1,
        "repeats": 0,
        "least": "0.01",
        "most": "0.04",
        "unpriced": 0,
        "refusal": None,
    }
    assert (len(client.list()), len(list(cli.cwd.iterdir()))) == (1, 2)
    bad = cli("enqueue", "--file", "-", "--dry-run", input="prompt,n\nx,1\nx,9\n", code=2)
    assert "line 3: n must be" in bad.stderr
    sandbox.apply(routes("a, cost = 0.01", "b"))
    assert "Cost: unknown: 1 job may go" in cli("enqueue", "x", "--dry-run").stdout


@pytest.mark.parametrize(
    ("member", "options", "least", "most"),
    [
        ("cost = 1, outputs_per_call = 4, extra_body = { n = 3 }", {}, 3, 3),
        ("cost = 1", {"params": {"num_outputs": "4"}}, 4, 4),
        ("cost = 1", {"params": {"num_outputs": [4]}}, 1, 1),
        ("max_tokens = 5", {"params": {"max_completion_tokens": 70}}, 0, 70),
        ("max_tokens = 5", {"n": 2}, 0, 10),
        ("max_tokens = 5", {"max_tokens": 7}, 0, 7),
        ("extra_body = { max_completion_tokens = 9 }", {"max_tokens": 7}, 0, 9),
    ],
)
def test_an_estimate_follows_what_will_be_sent(sandbox, member, options, least, most):
    by_token = "" if "cost" in member else ", cost_per_million_tokens = { input = 0, output = 1e6 }"
    allowed = "allow_params = ['num_outputs', 'max_completion_tokens']"
    sandbox.apply(routes(f"a, {member}{by_token}", route=allowed))
    estimate = sandbox.client.estimate([{"prompt": "x", **options}])
    assert (estimate.least, estimate.most) == (least, most)
