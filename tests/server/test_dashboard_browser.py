"""The dashboard in Chromium."""

import pytest
from playwright.sync_api import expect

from orchestrator.testing import Gate, Reply
from tests.support.dashboard import PAGES, PAIR, chromium

MARKUP = "<img src=x onerror='document.title=1'><script>document.title=1</script>{{ 7*7 }}"
MODEL = """
from orchestrator import LocalModel

class Echo(LocalModel):
    def load(self, device):
        pass

    def generate(self, batch):
        return [request.prompt for request in batch]
"""
expect.set_options(timeout=30_000)


@pytest.fixture
def browser(served):
    """Gone before the service is, which cannot close while Playwright's event loop runs."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, served):
    """Gives a page that has logged in. No page may fail a script, or ask for anything elsewhere."""
    contexts, faults = [], []

    def log_in(**options):
        contexts.append(browser.new_context(base_url=f"{served.url}/dashboard/", **options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(served.url) or faults.append(sent.url))
        page.goto(served.url)
        page.get_by_label("Admin key").fill(served.key())
        press(page, "Log in")
        return page

    yield log_in
    for context in contexts:
        context.close()
    assert not faults


def press(where, name):
    with getattr(where, "page", where).expect_navigation():
        where.get_by_role("button", name=name).click()


def test_a_prompt_is_tried_and_its_picture_arrives_by_itself(visit, sandbox, client):
    gate = Gate()
    sandbox.provider.always(Reply(gate=gate))
    page = visit()
    page.get_by_role("link", name="Try a prompt").click()
    page.get_by_label("Prompt", exact=True).fill("a fox")
    page.get_by_label("Image size").fill("320x200")
    with sandbox.working():
        page.get_by_role("button", name="Generate").dblclick()
        expect(page.locator("h1")).to_contain_text("running")
        page.reload()
        gate.open()
        expect(page.get_by_alt_text("Output 1")).to_have_js_property("naturalWidth", 320)
    assert len(client.list()) == len(sandbox.provider.calls) == 1
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("#throughput .bar.succeeded")).to_be_visible()
    expect(page.locator("#latency .line")).to_have_count(2)
    expect(page.locator(".card img")).not_to_have_js_property("naturalWidth", 0)


def test_jobs_are_found_cancelled_and_retried_without_scripts(visit, client):
    job = client.enqueue("a fox", route="text")
    client.enqueue("a hen", route="image")
    page = visit(java_script_enabled=False)
    page.goto("jobs")
    page.locator("[name=route]").select_option("text")
    press(page, "Filter")
    expect(page.locator(".card .prompt")).to_have_text(["a fox"])
    page.get_by_label("Job id").fill(f" {job.id} ")
    press(page, "Find")
    expect(page.locator(".timeline")).to_contain_text("no worker is running")
    press(page, "Cancel")
    assert client.get(job.id).status == "cancelled"
    press(page, "Retry")
    assert page.url.endswith(client.list(status="queued")[0].id) and len(client.list()) == 3
    press(page, "Log out")
    page.goto("jobs")
    expect(page.locator("h1")).to_have_text("Log in")


def test_an_outage_shows_and_its_provider_can_be_switched(visit, sandbox, client):
    sandbox.apply(PAIR)
    sandbox.simulator.provider("first").always(Reply.error(503, message=MARKUP))
    moved, *_ = client.enqueue_many([{"prompt": "a fox"}] * 10)
    sandbox.drain(concurrency=1)
    page = visit()
    expect(page.locator("#spend .legend")).to_have_text("second")
    page.goto(f"jobs/{moved.id}")
    steps = ["Enqueued", "at first/m", "at second/m", "Succeeded"]
    expect(page.locator(".timeline li")).to_contain_text(steps)
    expect(page.locator(".timeline .failed").first).to_contain_text(MARKUP)

    page.goto("providers")
    first = page.locator("#provider-first")
    expect(first.locator(".figures dd")).to_contain_text(["open", "0", "$0.00", "$7.00"])
    expect(first).to_contain_text(MARKUP)
    press(first, "Reset breaker")
    expect(first.locator(".figures .badge")).to_have_text("closed")
    press(first, "Disable")
    expect(first.locator("h2 .badge")).to_have_text("disabled")
    press(first, "Enable")
    expect(first.locator("h2 .badge")).not_to_have_text("disabled")


def test_a_refresh_leaves_forms_and_scrolling_alone(visit, client):
    client.enqueue_many([{"prompt": "old", "route": "text"}] * 40)
    page = visit()
    page.goto("jobs")
    page.mouse.move(0, 0)
    page.get_by_label("Owner").fill("half typ")
    page.evaluate("scrollTo(0, 60)")
    client.enqueue("new", route="text")
    expect(page.locator(".card .prompt")).to_have_text(["new", *["old"] * 40])
    expect(page.get_by_label("Owner")).to_have_value("half typ")
    expect(page.get_by_label("Owner")).to_be_focused()
    assert page.evaluate("scrollY") == 60
    client.revoke_key(client.list_keys()[0].id)
    expect(page.locator("h1")).to_have_text("Log in")


@pytest.mark.parametrize("width", [360, 800, 1280])
def test_users_text_stays_text_and_fits_the_screen(visit, sandbox, client, width):
    text = MARKUP + "w" * 150
    job = client.enqueue(text, route="text", owner=text, key=text, metadata={text: text})
    sandbox.drain()
    page = visit(viewport={"width": width, "height": 700})
    with sandbox.working():
        for path in (*PAGES, f"/jobs/{job.id}"):
            page.goto(f".{path}")
            assert page.evaluate("document.documentElement.scrollWidth") == width, path
            assert page.locator("main script, [onerror]").count() == 0
    expect(page.locator(".text")).to_have_text([text, f"A simulated answer to: {text}"])


def test_workers_and_their_devices_are_shown(visit, sandbox, cli):
    (cli.cwd / "mine.py").write_text(MODEL)
    sandbox.apply("""
        providers.gpu = { kind = "local", model = "mine:Echo" }
        routes.main = { kind = "text", members = [{ provider = "gpu" }] }
    """)
    page = visit()
    page.goto("workers")
    expect(page.get_by_text("No worker is running")).to_be_visible()
    cli.worker("--local", "gpu")
    expect(page.locator("#running tbody tr")).to_contain_text(["gpu"])
    expect(page.locator("#devices .badge")).to_have_text("idle")
