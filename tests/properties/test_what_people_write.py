"""Times, numbers, ids, files of jobs and routes files: a value comes back, or our own error."""

import json
import math
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from uuid import UUID

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from orchestrator.cli import fields
from orchestrator.cli.job_file import read_jobs
from orchestrator.cli.times import read_day, read_moment
from orchestrator.client import admin
from orchestrator.client.accounts import limit_changes
from orchestrator.domain.errors import ConfigError, InvalidRequest, NotFound
from orchestrator.domain.ids import checked_id
from orchestrator.domain.request import JobOptions
from orchestrator.domain.times import LONGEST, read_span, write_span
from orchestrator.providers.kinds import KINDS
from orchestrator.routing.entries import OwnerEntry, RouteEntry, WebhookEntry
from tests.properties.texts import JSON, TEXT, damaged, made_of, value_or
from tests.support.samples import routes

UNITS = {"s": 1, "min": 60, "H": 3600, " days": 86_400, "w": 604_800}
TIMES = damaged(
    *("2030-12-31 09:00+01:00", "0001-01-01T00:00+23:59", "9999-12-31 23:59", "31.12.2030 9:00"),
    *("Dec 31, 2030 9am UTC+1", "2030/12/31 9h30m", "in 1h 30m", "36500d ago", "tomorrow"),
)
ZONES = st.integers(-12 * 4, 14 * 4).map(lambda n: timezone(timedelta(minutes=15 * n)))
MOMENTS = st.datetimes(datetime(1970, 1, 1), datetime(2999, 1, 1), timezones=ZONES)
FORMATS = ("%Y-%m-%d %H:%M%z", "%d.%m.%Y %H:%M UTC%z", "%b %d, %Y %I:%M%p %z", "%Y/%m/%d %H:%M %z")
with_a_fixture = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@given(
    st.lists(st.tuples(st.integers(0, 999), st.sampled_from(list(UNITS))), min_size=1, max_size=4)
)
def test_a_span_is_the_sum_of_its_terms(terms):
    text = " ".join(f"{number}{unit}" for number, unit in terms)
    assert read_span(text) == timedelta(seconds=sum(n * UNITS[unit] for n, unit in terms))


@given(st.integers(0, 365 * 86_400_000))
def test_a_span_is_read_as_it_was_written(milliseconds):
    assert read_span(write_span(milliseconds / 1000)) == timedelta(milliseconds=milliseconds)


@given(made_of("1", "0.5", "999999999", "s", "w", " "))
@example("1s" * 49 + "1ms")
def test_no_part_of_a_span_is_ignored(text):
    assert timedelta(0) <= (read_span(text) or LONGEST) <= LONGEST
    assert read_span(text + "?") is None


@given(MOMENTS, st.sampled_from(FORMATS))
def test_a_moment_is_read_as_it_was_written(moment, format):
    text = moment.strftime(format)
    assert read_moment("it", text) == moment.replace(second=0, microsecond=0)
    assert read_day("it", text) == moment.astimezone(UTC).date()


@given(TIMES, st.booleans())
@example("2030-12-31 09:" + "9" * 30, False)
def test_any_time(text, past):
    moment = value_or(InvalidRequest, read_moment, "it", text, past=past)
    assert moment is None or isinstance(moment, timedelta) or moment.tzinfo is UTC
    assert isinstance(value_or(InvalidRequest, read_day, "it", text), date | None)


@given(st.integers(0, 2**63), st.sampled_from(["", ",", " ", "'"]), st.sampled_from("xX*"))
def test_numbers_and_sizes_are_read_as_a_spreadsheet_shows_them(number, separator, times):
    cells = [("seed", f"{number:,}".replace(",", separator)), ("size", f"{number} {times}7")]
    assert fields.to_request(cells, Path()) == {"params": {"seed": number, "size": f"{number}x7"}}


@given(st.decimals() | st.floats() | st.integers() | damaged("12.50", "1e9"))
def test_a_budget_is_never_more_than_was_given(amount):
    if changes := value_or(InvalidRequest, limit_changes, {"daily_budget": amount}):
        kept, given = Decimal(changes["daily_budget"]), Decimal(str(amount))
        assert kept == given == math.inf or (
            0 <= kept <= 10**9 and kept <= given < kept + Decimal("1e-12")
        )


@given(st.uuids(), damaged(str(UUID(int=2**127)), "0" * 32))
def test_an_id_has_one_spelling(job_id, text):
    spellings = (job_id, job_id.hex, f" {str(job_id).upper()}\n")
    assert set(map(checked_id, spellings)) == {str(job_id)}
    found = value_or(NotFound, checked_id, text)
    assert found is None or found == str(UUID(found))


def read(folder, name, text):
    (folder / name).write_bytes(text.encode(errors="surrogatepass"))
    return read_jobs(folder / name, ["quality"])


@with_a_fixture
@given(
    made_of(*fields.COLUMNS, "prompt", ",", ",", ";", "param.", '{"', '":', most=5),
    made_of(",", "\n", "\r", '"', "1", "x", "=", "{}", "[", "```", "#N/A", "2030-01-01", most=12),
    st.sampled_from(["jobs.csv", "jobs.txt", "jobs.jsonl"]),
)
def test_any_file_of_jobs(tmp_path, header, body, name):
    text = f"prompt,{header}\n{body}"
    if file := value_or(InvalidRequest, read, tmp_path, name, text):
        lines = {*file.requests, *file.problems}
        assert lines and lines <= set(range(1, len(text.splitlines()) + 2))


@with_a_fixture
@given(st.dictionaries(st.sampled_from(fields.COLUMNS[1:]) | TEXT, JSON | TIMES, max_size=3))
def test_any_record_is_a_job_or_a_problem(tmp_path, record):
    file = read(tmp_path, "jobs.jsonl", json.dumps(record | {"prompt": "a fox"}))
    assert [*file.requests, *file.problems] == [1]


@with_a_fixture
@given(
    st.lists(st.from_regex(r"\A(a [a-z ]{0,9}z)?\Z"), min_size=1).filter(any),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([None, [], [""], [" ", ""]]),
)
def test_prompts_keep_their_line_numbers(tmp_path, lines, newline, around_a_fence):
    above = [] if around_a_fence is None else [*around_a_fence, "```text "]
    below = above and ["```", *around_a_fence]
    file = read(tmp_path, "jobs.txt", newline.join([*above, *lines, *below]))
    numbered = enumerate(lines, len(above) + 1)
    assert file.requests == {number: {"prompt": line} for number, line in numbered if line}


@with_a_fixture
@given(
    st.sampled_from(sorted(JobOptions.__annotations__.keys() - {"inputs", "mask"})), JSON | TIMES
)
def test_any_option_is_taken_or_refused_by_name(client, name, value):
    """A fault of PostgreSQL's own would abort the caller's transaction."""
    request = {"prompt": "a fox", "route": "text", name: value}
    estimate = value_or(InvalidRequest, client.estimate, [request])
    assert estimate is None or estimate.jobs == 1


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{as_toml(k)} = {as_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(as_toml, value))}]"
    if value is None:
        return "2030-01-01"  # TOML has no null, and JSON no date.
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


@st.composite
def routes_files(draw):
    """A sound file for any kind, with one key set to anything."""
    kind = draw(st.sampled_from(sorted(KINDS)))
    provider = {"kind": kind} | {
        "local": {"model": "module:Class"},
        "remote": {},
    }.get(kind, {"base_url": "http://localhost:1"})
    member = {"provider": "p", "model": "owner/name"}
    route = {"kind": "text" if kind == "anthropic" else "image", "members": [member]}
    owner, webhook = {}, {"url": "http://localhost:1", "secret_env": "SECRET"}
    types = (*KINDS[kind], RouteEntry, OwnerEntry, WebhookEntry)
    tables = zip((provider, member, route, owner, webhook), types, strict=True)
    table, key = draw(
        st.sampled_from([(t, key) for t, entry in tables for key in entry.model_fields])
    )
    table[key] = draw(JSON | damaged("http://[::1]:80/v1?a=b", "10m", "0.04", "~/a.json", "a/b:c"))
    sections = {"providers": provider, "routes": route, "owners": owner, "webhooks": webhook}
    return "\n".join(f"{name}.p = {as_toml(table)}" for name, table in sections.items())


@with_a_fixture
@given(routes_files())
@example("a = " + "9" * 5000)
@example(routes("a", a='base_url = "http://localhost:1"', route='template = "{prompt}\\u0000"'))
def test_any_routes_file(client, tmp_path, text):
    (tmp_path / "routes.toml").write_bytes(text.encode(errors="surrogatepass"))
    if config := value_or(ConfigError, admin.read_routes, tmp_path / "routes.toml"):
        assert value_or(ConfigError, admin.apply, client._backend, config, dry_run=True) != []
