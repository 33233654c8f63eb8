"""What every provider kind must do. Subclass `Contract` in a test module to hold a kind to it."""

import io
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import pytest
from PIL import Image

from orchestrator.domain.errors import InvalidRequest
from orchestrator.domain.failure import Code, Failure
from orchestrator.domain.generation import MediaKind
from orchestrator.domain.request import FEATURES
from orchestrator.providers.media import to_png
from orchestrator.testing.direct import Direct
from orchestrator.testing.pictures import draw_picture
from orchestrator.testing.protocol import Protocol
from orchestrator.testing.replies import Gate, Reply
from orchestrator.testing.sandbox import Sandbox
from orchestrator.testing.simulated_provider import SimulatedProvider
from orchestrator.testing.simulator import Simulator

KEY = "contract:0123456789abcdef"
PROMPT = 'a "fox" {at} 100% dawn\n& café 🦊'
TEXT = "One two three four five six seven eight nine ten eleven twelve."
_PARAMS = {
    "size": "768x512",
    "seed": 7,
    "negative_prompt": "blurry",
    "system": "be brief",
    "history": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}],
    "max_tokens": 50,
    "temperature": 0.5,
}
# What a proxy answers, with no marker of the provider's.
_BARE_ERRORS: Sequence[tuple[Reply, Code]] = (
    (Reply(status=401, body=b""), "unauthorized"),
    (Reply(status=402, body=b""), "quota"),
    (Reply(status=403, body=b"<html>Forbidden</html>"), "unauthorized"),
    (Reply(status=404, body=b""), "model_not_found"),
    (Reply(status=408, body=b""), "unavailable"),
    (Reply(status=413, body=b"<html>Too large</html>"), "invalid_request"),
    (Reply(status=429, body=b"[]"), "rate_limited"),
    (Reply(status=502, body=b"<html>\xff Bad Gateway</html>"), "unavailable"),
    (Reply(status=504, body=b""), "timeout"),
    (Reply(body=b"<html>Welcome</html>"), "bad_output"),
)


class Contract:
    kind: ClassVar[str]
    # The simulator's side of it, for a kind that is not built in.
    protocol: ClassVar[type[Protocol] | None] = None
    route_kind: ClassVar[MediaKind] = "image"
    # The member's entry, after its provider.
    member: ClassVar[str] = 'model = "m"'
    # The provider's own errors, each with its code.
    errors: ClassVar[Sequence[tuple[Reply, Code]]] = ()
    can_cancel: ClassVar[bool] = True

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "error_code" in metafunc.fixturenames:
            metafunc.parametrize(("reply", "error_code"), [*_BARE_ERRORS, *self.errors])

    def routes(self, simulator: Simulator, entry: str = "") -> str:
        simulator.provider("p", self.protocol)
        return f"""
            [providers.p]
            kind = "{self.kind}"
            base_url = "{{simulator}}/p/v1"
            api_key_env = "CONTRACT_KEY"
            {entry}
            [routes.main]
            kind = "{self.route_kind}"
            max_failover = 1
            members = [{{ provider = "p", {self.member} }}]"""

    @pytest.fixture
    def simulator(self) -> Iterator[Simulator]:
        with Simulator() as simulator:
            yield simulator

    @pytest.fixture
    def direct(self, simulator: Simulator) -> Direct:
        return Direct(simulator.routes(self.routes(simulator)), KEY)

    @pytest.fixture
    def server(self, simulator: Simulator, direct: Direct) -> SimulatedProvider:
        simulator.provider("p").api_key = KEY
        return simulator.provider("p")

    @pytest.fixture
    def system(self, orchestrator_sandbox: Sandbox, monkeypatch: pytest.MonkeyPatch) -> Sandbox:
        """A sandbox whose one route and whose `provider` are this kind's."""
        monkeypatch.setenv("CONTRACT_KEY", KEY)
        sandbox = orchestrator_sandbox
        sandbox.apply(self.routes(sandbox.simulator))
        sandbox.provider = sandbox.simulator.provider("p")
        sandbox.provider.api_key = KEY
        return sandbox

    @pytest.fixture
    def needed(self, direct: Direct) -> dict[str, Any]:
        """The least that the member takes."""
        return {name: _example(name) for name in direct.member.requires}

    def test_a_job_is_bought_once_and_stored_as_it_came(
        self, system: Sandbox, needed: dict[str, Any]
    ) -> None:
        picture = draw_picture("contract", 80, 60)
        system.provider.always(Reply(images=[picture], text=TEXT, links=True))
        job = system.client.enqueue(PROMPT, **needed)
        system.drain()
        job = system.client.get(job.id)
        expected = picture if self.route_kind == "image" else TEXT.encode()
        assert list(map(system.client.read, job.outputs)) == [expected]
        assert [call.prompt for call in system.provider.calls] == [PROMPT]
        assert (job.warnings, bool(job.attempts[0].request_id)) == ([], True)
        assert KEY not in str(system.simulator.downloads)

    def test_each_feature_means_the_same_or_is_refused(
        self, system: Sandbox, direct: Direct, server: SimulatedProvider, needed: dict[str, Any]
    ) -> None:
        for name in sorted(FEATURES - {"n"}):
            request = needed | {name: _example(name)}
            request |= {"inputs": _example("inputs")} if name == "mask" else {}
            if name in direct.member.features:
                direct.attempt(**request)
                _assert_was_asked(server, name)
            else:
                with pytest.raises(InvalidRequest, match=f"takes no .*{name}"):
                    system.client.enqueue("a fox", **request)

    def test_a_count_gives_that_many_and_no_seed_twice(
        self, direct: Direct, server: SimulatedProvider, needed: dict[str, Any]
    ) -> None:
        seeded: dict[str, Any] = {"seed": 7} if "seed" in direct.member.features else {}
        answer = direct.attempt(n=3, **seeded, **needed)
        assert len(answer.images or answer.texts) == sum(c.asked.n for c in server.calls) == 3
        if seeded:
            assert len({call.asked.seed for call in server.calls}) == len(server.calls)

    def test_each_error_gets_its_code_from_one_call(
        self,
        direct: Direct,
        server: SimulatedProvider,
        needed: dict[str, Any],
        reply: Reply,
        error_code: Code,
    ) -> None:
        server.always(reply)
        try:
            answer = direct.attempt(**needed)
        except Failure as failure:
            assert failure.code == error_code, failure.message
        else:  # Where an image is the whole body, only the worker's decoder can tell.
            assert (error_code, answer.images) == ("bad_output", [reply.body])
        assert len(server.calls) == 1

    def test_a_named_wait_is_kept(
        self, direct: Direct, server: SimulatedProvider, needed: dict[str, Any]
    ) -> None:
        server.always(Reply(status=429, body=b"", headers={"Retry-After": "17"}))
        assert _failure(direct, needed).wait == 17

    def test_an_answer_with_nothing_in_it_is_no_success(
        self, direct: Direct, server: SimulatedProvider, needed: dict[str, Any]
    ) -> None:
        server.always(Reply(images=[], text=""))
        assert _failure(direct, needed).code == "no_output"

    @pytest.mark.parametrize("when", ["before", "midway"])
    def test_a_lost_answer_is_unknown_and_not_sent_again(
        self, direct: Direct, server: SimulatedProvider, needed: dict[str, Any], when: Any
    ) -> None:
        server.always(Reply(hang_up=when, text=TEXT))
        assert _failure(direct, needed).lost
        assert len(server.calls) == 1

    def test_the_key_is_neither_echoed_nor_redirected(
        self,
        simulator: Simulator,
        direct: Direct,
        server: SimulatedProvider,
        needed: dict[str, Any],
    ) -> None:
        elsewhere = simulator.provider("elsewhere")
        server.script(
            lambda call: Reply(status=500, body=" ".join(call.headers.values()).encode()),
            Reply(status=307, body=b"", headers={"Location": f"{elsewhere.base_url}/models"}),
        )
        assert "[redacted]" in _failure(direct, needed).message
        assert "redirects are not followed" in _failure(direct, needed).message
        assert elsewhere.calls + elsewhere.other_calls == []

    def test_a_check_buys_nothing_and_finds_a_bad_key(
        self, direct: Direct, server: SimulatedProvider
    ) -> None:
        assert direct.check()
        server.api_key = "another key"
        with pytest.raises(Failure) as caught:
            direct.check()
        assert (caught.value.code, server.calls) == ("unauthorized", [])

    def test_a_cancel_reaches_the_provider(self, system: Sandbox, needed: dict[str, Any]) -> None:
        server = system.provider
        server.always(Reply(gate=Gate()))
        job = system.client.enqueue("a fox", **needed)
        with system.working():
            server.wait_for_calls(1)
            assert system.client.cancel(job.id).status == "cancelled"
            if not server.protocol.polled:
                server.wait_until(lambda: server.calls[0].abandoned)
            elif self.can_cancel:
                server.wait_until(lambda: server.jobs and server.jobs[0].cancelled)


class StreamingContract(Contract):
    """For a text route whose provider answers with a stream."""

    route_kind = "text"

    def test_text_reaches_a_listener_before_the_stream_ends(self, system: Sandbox) -> None:
        gate = Gate()
        system.provider.always(Reply(text=TEXT, stream_gate=gate))
        job = system.client.enqueue("a fox")
        pieces = []
        with system.working():
            for event in system.client.events(job.id, 30):
                if event.type == "text":
                    pieces.append(event.text)
                    gate.open()
        assert "".join(pieces) == TEXT != pieces[0]
        assert system.client.get(job.id).attempts[0].usage

    def test_a_stream_that_ends_early_is_no_success(
        self, direct: Direct, server: SimulatedProvider
    ) -> None:
        server.always(Reply(text=TEXT, hang_up="quietly"))
        failure = _failure(direct, {})
        assert (failure.code, failure.lost) == ("bad_output", True)


class PolledContract(Contract):
    """For a provider whose jobs are submitted, and then polled."""

    def test_a_failed_poll_is_repeated_as_itself(
        self, direct: Direct, server: SimulatedProvider, needed: dict[str, Any]
    ) -> None:
        faults = [
            Reply(status=503, body=b""),
            Reply(body=b"<html>Maintenance</html>"),
            Reply(status=404, body=b""),
        ]
        server.intercept = lambda call: faults.pop() if faults and server.jobs else None
        assert direct.attempt(**needed)
        assert (len(server.calls), faults) == (1, [])

    def test_another_worker_resumes_a_job_that_was_handed_back(
        self, system: Sandbox, needed: dict[str, Any]
    ) -> None:
        gate, server = Gate(), system.provider
        server.always(Reply(gate=gate))
        job = system.client.enqueue("a fox", **needed)
        with system.working():
            server.wait_until(lambda: server.jobs)
        [attempt] = system.client.get(job.id).attempts
        assert (attempt.outcome, attempt.request_id) == ("running", server.jobs[0].id)
        gate.open()
        system.drain()
        assert [attempt.outcome for attempt in system.client.get(job.id).attempts] == ["succeeded"]
        assert len(server.calls) == 1

    def test_run_timeout_cancels_the_job_before_the_next_attempt(
        self, system: Sandbox, needed: dict[str, Any]
    ) -> None:
        server, cancelled_first = system.provider, []
        system.apply(self.routes(system.simulator, "run_timeout = 0.5"))

        def second(_: object) -> Reply:
            cancelled_first.append(server.jobs[0].cancelled)
            return Reply()

        server.script(Reply(gate=Gate()), second)
        job = system.client.enqueue("a fox", **needed)
        system.drain()
        first, last = system.client.get(job.id).attempts
        assert first.error and first.error.code == "timeout"
        assert first.outcome == ("failed" if self.can_cancel else "unknown")
        assert (last.outcome, cancelled_first) == ("succeeded", [self.can_cancel])


def _failure(direct: Direct, request: dict[str, Any]) -> Failure:
    with pytest.raises(Failure) as caught:
        direct.attempt(**request)
    return caught.value


def _example(feature: str) -> Any:
    if feature == "inputs":
        return [to_png(Image.new("RGB", (64, 48), "red"))]
    if feature == "mask":
        mask = Image.new("L", (64, 48))
        mask.paste(255, (0, 0, 32, 48))
        return to_png(mask)
    return _PARAMS[feature]


def _assert_was_asked(server: SimulatedProvider, feature: str) -> None:
    asked = server.calls[-1].asked
    if feature == "size":
        assert asked.size == ((768, 512) if asked.exact_size else (3, 2))
    elif feature == "inputs":
        assert _pixels(asked.inputs[0], "RGB") == _pixels(_example("inputs")[0], "RGB")
    elif feature == "mask":
        assert asked.mask and _pixels(asked.mask, "L") == _pixels(_example("mask"), "L")
    else:
        assert getattr(asked, feature) == _PARAMS[feature]


def _pixels(data: bytes, mode: str) -> bytes:
    return Image.open(io.BytesIO(data)).convert(mode).tobytes()
