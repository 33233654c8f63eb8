"""The dashboard's log-in, forms and pages, over plain HTTP."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from orchestrator.server.dashboard import jobs, sessions
from tests.support.dashboard import PAGES, PAIR, Visitor
from tests.support.served import Served


@pytest.fixture
def stranger(served):
    with Visitor(served.url) as visitor:
        yield visitor


@pytest.fixture
def admin(served):
    with Visitor(served.url) as visitor:
        assert visitor.log_in(served.key()).status_code == 303
        yield visitor


def is_out(visitor):
    return visitor.get("/").headers.get("location") == "/dashboard/login"


def test_a_stranger_sees_and_changes_nothing(stranger, client):
    job = f"/jobs/{client.enqueue('a fox', route='text').id}"
    answers = [stranger.get(p) for p in (*PAGES, job, f"{job}/prompt", f"{job}/outputs/0")]
    answers += [stranger.post(p) for p in (f"{job}/cancel", "/providers/disable", "/try")]
    for answer in answers:
        assert answer.headers["location"].startswith("/dashboard/login")
    assert [job.status for job in client.list()] == ["queued"]


def test_only_an_admins_key_logs_in(served, stranger):
    for key, why in ((served.key("acme"), "not an admin"), ("orch_wrong", "not known")):
        answer = stranger.log_in(key)
        assert answer.status_code == 403 and why in answer.text and key not in answer.text
        assert is_out(stranger)


def test_the_cookie_is_guarded_and_is_stored_nowhere(served, stranger, sql):
    key = served.key()
    cookie = stranger.log_in(f" {key}\n").headers["set-cookie"]
    assert {"HttpOnly", "SameSite=lax", "Path=/dashboard"} <= set(cookie.split("; "))
    assert "Secure" not in cookie and key not in cookie
    assert stranger.cookies[sessions.COOKIE] not in str(sql("SELECT * FROM orchestrator.logins"))
    for header in ({"x-forwarded-proto": "https"}, {"origin": served.url.replace(":", "s:", 1)}):
        answer = stranger.post("/login", data={"key": key}, headers=header)
        assert "Secure" in answer.headers["set-cookie"]


@pytest.mark.parametrize("ending", ["log out", "revoke", "expire"])
def test_a_log_in_ends_at_once(admin, stranger, client, sql, ending):
    stranger.cookies.update(admin.cookies)
    assert not is_out(stranger)
    if ending == "log out":
        admin.submit("/logout")
    elif ending == "revoke":
        client.revoke_key(client.list_keys()[0].id)
    else:
        sql("UPDATE orchestrator.logins SET expires_at = now()")
    assert is_out(stranger)


def test_logging_in_leads_only_to_the_dashboards_own_pages(served, stranger):
    key, asked = served.key(), stranger.get("/jobs?status=failed&owner=a+b").headers["location"]
    wanted = httpx.URL(asked).params["next"]
    back = stranger.log_in(key, next=wanted).headers["location"]
    assert back == "/dashboard/jobs?status=failed&owner=a+b"
    for other in ("//other.invalid", "https://other.invalid", "/../v1", "/\\x", "/jobs\r\na: b"):
        assert stranger.log_in(key, next=other).headers["location"] == "/dashboard/"


def test_a_link_logs_in_once_and_is_no_cookie(served, stranger, client):
    link = sessions.one_use_link(client._backend, client.create_key(admin=True).id)
    as_cookie = {"cookie": f"{sessions.COOKIE}={httpx.URL(link).params['token']}"}
    assert stranger.get("/", headers=as_cookie).status_code == 303
    assert stranger.get(served.url + link).status_code == 303 and not is_out(stranger)
    assert httpx.get(served.url + link).status_code == 403


def test_every_form_needs_its_own_visitors_token(served, admin, stranger, client, sql):
    job = client.enqueue("a fox", route="text")
    stranger.log_in(served.key())
    fields = {"provider": "simulated", "prompt": "a hen", "route": "text", "once": "1"}
    paths = [f"/jobs/{job.id}/{action}" for action in ("cancel", "retry")]
    paths += [f"/providers/{action}" for action in ("enable", "reset", "disable")]
    for path in (*paths, "/try", "/logout"):
        for token in ("", "é", stranger.field("csrf")):
            assert admin.post(path, data=fields | {"csrf": token}).status_code == 403
    assert [job.status for job in client.list()] == ["queued"]
    assert sql("SELECT disabled FROM orchestrator.providers") == [{"disabled": False}]


@pytest.mark.parametrize(
    "headers",
    [{"origin": "http://other.invalid"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}],
)
def test_another_site_cannot_log_a_browser_in(served, stranger, headers):
    assert stranger.post("/login", data={"key": served.key()}, headers=headers).status_code == 403
    assert is_out(stranger)


def test_errors_are_pages_that_name_the_cause(admin, client):
    job = client.enqueue("a fox", route="text")
    for answer, status, words in (
        (admin.get("/nowhere"), 404, "Not Found"),
        (admin.get("/static/nothing.css"), 404, "Not Found"),
        (admin.get("/?span=1y"), 400, "span"),
        (admin.get("/jobs?status=done"), 400, "status"),
        (admin.get("/jobs?route=imag"), 400, "did you mean"),
        (admin.get("/jobs?owner=%00"), 400, "cannot be stored"),
        (admin.get("/jobs?before=1"), 404, "not a job id"),
        (admin.get("/jobs/find?id=<i>"), 404, "&lt;i&gt;"),
        (admin.get(f"/jobs/{job.id}/outputs/0"), 404, "it is queued"),
        (admin.submit(f"/jobs/{job.id}/retry"), 400, "only a failed or cancelled job"),
        (admin.submit("/providers/reset", provider="nobody"), 404, "unknown provider"),
        (admin.post("/login", content=b"key=%ff"), 400, "cannot be read"),
        (admin.post("/login", content=iter([b"k" * 20_000])), 413, "larger than"),
    ):
        assert (answer.status_code, words in answer.text) == (status, True), answer.text
        assert answer.headers["content-type"].startswith("text/html")
        assert "frame-ancestors 'none'" in answer.headers["content-security-policy"]


def test_a_fault_is_a_page_that_tells_nothing(admin, monkeypatch):
    monkeypatch.setattr(jobs, "find_cards", None)
    answer = admin.get("/jobs")
    assert answer.status_code == 500 and "<h1>" in answer.text and "NoneType" not in answer.text


def test_an_empty_system_says_what_to_do(admin, sql):
    assert "No worker is running" in admin.page("/")
    sql("DELETE FROM orchestrator.routes; DELETE FROM orchestrator.providers")
    hints = ["no routes yet", "No jobs yet", "No providers yet", "No worker", "No routes yet"]
    for path, hint in zip(PAGES, hints, strict=True):
        assert hint in admin.page(path)


def test_it_works_under_a_prefix(sandbox):
    def mounted(app):
        return Starlette(routes=[Mount("/tools/ai", app)])

    with Served(sandbox, mounted, "/tools/ai") as served, Visitor(served.url) as visitor:
        for path in ("/", "/dashboard"):
            arrived = visitor.get(served.url + path, follow_redirects=True)
            assert arrived.url.path == "/tools/ai/dashboard/login"
        assert visitor.get("/jobs").headers["location"].endswith("/login?next=%2Fjobs")
        assert "Path=/tools/ai/dashboard;" in visitor.log_in(served.key()).headers["set-cookie"]
        sandbox.worker().process_one(sandbox.client.enqueue("a fox", route="image").id)
        pages = "".join(map(visitor.page, PAGES))
        for link in set(re.findall(r'(?:href|src)="([^"]+)"', pages)):
            assert link.startswith("/tools/ai/dashboard/")
            assert visitor.get(visitor.base_url.join(link.replace("&amp;", "&"))).is_success


def test_the_gallery_filters_and_pages(admin, client, by_hand, monkeypatch):
    def add():
        pairs = [(route, owner) for route in ("image", "text") for owner in ("ann", "b&b")]
        return client.enqueue_many({"prompt": "x", "route": r, "owner": o} for r, o in pairs)

    add()
    by_hand.play(None, None, None, "content_policy")
    client.cancel(add()[0].id)
    by_hand.claim(2)
    add()
    everything = client.list()
    assert len({job.status for job in everything}) == 5
    for status in ("", "queued", "running", "succeeded", "failed", "cancelled"):
        for route, owner in (("", ""), ("text", ""), ("", "b&b"), ("image", "ann")):
            assert admin.listed(status=status, route=route, owner=owner) == [
                job.id
                for job in everything
                if status in ("", job.status)
                and route in ("", job.route)
                and owner in ("", job.owner)
            ]

    monkeypatch.setattr(jobs, "PAGE", 4)
    older = re.search(r'rel="next" href="/dashboard([^"]+)"', admin.page("/jobs", owner="b&b"))[1]
    rest = dict(httpx.URL(older.replace("&amp;", "&")).params)
    assert admin.listed(owner="b&b") + admin.listed(**rest) == [
        job.id for job in client.list(owner="b&b")
    ]
    assert 'rel="next"' not in admin.page("/jobs", **rest)


def test_a_huge_prompt_makes_no_huge_page(admin, sandbox, client):
    prompt = "<b>" + "fox " * 249_000
    job = client.enqueue(prompt, route="text", system="s" * 500_000)
    sandbox.drain()
    for path in ("/", "/jobs", f"/jobs/{job.id}"):
        page = admin.page(path)
        assert "&lt;b&gt;fox" in page and len(page) < 60_000
    whole = admin.get(f"/jobs/{job.id}/prompt")
    assert whole.text == prompt and whole.headers["content-type"].startswith("text/plain")
    assert admin.page(f"/jobs/{job.id}/outputs/0").endswith(prompt)


def test_one_form_buys_one_job_until_it_is_edited(admin, client):
    form = {"once": admin.field("once", "/try"), "route": "text", "prompt": "a\r\nfox"}
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda _: admin.submit("/try", **form), range(4)))
    [job] = client.list()
    assert (job.prompt, job.owner) == ("a\nfox", "dashboard")
    assert {answer.headers["location"] for answer in answers} == {f"/dashboard/jobs/{job.id}"}
    admin.submit("/try", **form | {"prompt": "a hen"})
    admin.submit("/try", **form | {"once": admin.field("once", "/try")})
    assert len(client.list()) == 3


def test_a_refused_prompt_is_not_lost(admin, client):
    answer = admin.submit("/try", once="1", route="image", prompt="</textarea>fox", size="big")
    assert answer.status_code == 400 and "size must be WIDTHxHEIGHT" in answer.text
    assert "&lt;/textarea&gt;fox</textarea>" in answer.text and not client.list()


def test_a_provider_that_is_off_in_the_file_is_not_enabled(admin, sandbox):
    sandbox.apply(PAIR.replace("daily_budget = 7", "enabled = false"))
    assert "Off in the routes file" in admin.page("/providers")
    answer = admin.submit("/providers/enable", provider="first")
    assert answer.status_code == 409 and "enabled = false" in answer.text


def test_spend_beyond_the_dearest_providers_is_added_up(admin, sql):
    sql("""INSERT INTO orchestrator.ledger
           SELECT '', (now() AT TIME ZONE 'UTC')::date, 'p' || n, 1, 1, 0, 0, n, 0, 0, 1
           FROM generate_series(1, 6) n""")
    page = admin.page("/")
    assert "p3: $3.00\np4: $4.00\np5: $5.00\np6: $6.00\nOthers: $3.00" in page
    assert "$21.00" in page and "6 attempts of unknown price" in page
