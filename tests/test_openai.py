"""The `openai` kind, over real HTTP."""

import asyncio
import base64
import gzip
from email.utils import formatdate
from time import time

import pytest
from PIL import Image

from orchestrator.domain.failure import Failure
from orchestrator.providers.adapter import Call, InputImage
from orchestrator.providers.download import is_public
from orchestrator.providers.http import Http
from orchestrator.providers.openai_entries import OpenAIEntry
from orchestrator.providers.provider import Provider
from orchestrator.routing.snapshot import Member
from orchestrator.testing import Reply, Simulator
from tests.support.samples import encode, left_half_mask, opened, picture


@pytest.fixture
def simulator():
    with Simulator() as simulator:
        yield simulator


@pytest.fixture
def server(simulator):
    return simulator.provider("p")


@pytest.fixture
def generate(server):
    def call(
        kind="image", *, entry=(), key=None, inputs=(), mask=None, extra=(), api=None, **params
    ):
        config = OpenAIEntry(**{"kind": "openai", "base_url": server.base_url, **dict(entry)})
        member = Member.model_construct(model="m/1", extra_body=dict(extra), options={"api": api})
        images = [InputImage(data, Image.MIME[opened(data).format]) for data in inputs]

        async def once():
            http = Http()
            try:
                provider = Provider(config.model_dump(), key, http)
                return await provider.generate(Call(kind, member, "a fox", params, images, mask))
            finally:
                await http.close()

        return asyncio.run(once())

    return call


def failure_of(generate, *args, **options):
    with pytest.raises(Failure) as caught:
        generate(*args, **options)
    return caught.value


def error(status, **fields):
    return Reply(status=status, json={"error": {"message": "no", **fields}})


def choice(**fields):
    return Reply(json={"choices": [{"message": {"content": "some"}, **fields}]})


def test_a_generation_sends_only_what_was_set(generate, server):
    answer = generate(n=1)
    [call] = server.calls
    assert (call.path, call.fields) == ("images/generations", {"model": "m/1", "prompt": "a fox"})
    assert "Authorization" not in call.headers
    assert opened(answer.images[0]).size == (256, 256)
    assert answer.request_id.startswith("req_")


def test_the_members_model_and_extra_body_win(generate, server):
    generate(extra={"quality": "low"}, quality="high", background="opaque", n=2, size="64x32")
    assert server.calls[0].fields == {
        "model": "m/1",
        "prompt": "a fox",
        "quality": "low",
        "background": "opaque",
        "n": 2,
        "size": "64x32",
    }


def test_an_edit_sends_every_input_and_a_mask_that_is_clear_where_it_was_white(generate, server):
    jpeg = picture(format="JPEG")
    inputs = [picture(), jpeg, picture(format="GIF")]
    generate(inputs=inputs, mask=left_half_mask(), n=2, extra={"flag": True})
    [call] = server.calls
    assert call.path == "images/edits"
    assert call.fields == {"model": "m/1", "prompt": "a fox", "n": "2", "flag": "true"}
    assert [(part, mime_type) for part, mime_type, _ in call.files] == [
        *(("image[]", "image/png"), ("image[]", "image/jpeg"), ("image[]", "image/png")),
        ("mask", "image/png"),
    ]
    assert call.files[1][2] == jpeg
    alpha = opened(call.files[3][2]).getchannel("A")
    assert (alpha.size, alpha.getpixel((5, 5)), alpha.getpixel((60, 5))) == ((64, 48), 0, 255)


def test_a_photo_stored_on_its_side_is_sent_upright(generate, server):
    exif = Image.Exif()
    exif[0x0112] = 6
    generate(inputs=[encode(Image.new("RGB", (64, 48)), "JPEG", exif=exif)])
    assert opened(server.calls[0].files[0][2]).size == (48, 64)


def test_chat_with_a_system_prompt_and_an_image(generate, server):
    answer = generate("text", inputs=[picture()], system="be brief", max_tokens=9, temperature=0)
    uri = "data:image/png;base64," + base64.b64encode(picture()).decode()
    content = [{"type": "text", "text": "a fox"}, {"type": "image_url", "image_url": {"url": uri}}]
    assert server.calls[0].fields == {
        "model": "m/1",
        "messages": [
            {"role": "system", "content": "be brief"},
            {"role": "user", "content": content},
        ],
        "max_tokens": 9,
        "temperature": 0,
    }
    assert answer.texts == ["A simulated answer to: a fox"]
    assert answer.usage["prompt_tokens"] == 2


@pytest.mark.parametrize(
    ("base_url", "token_field", "image_api"),
    [
        ("https://api.openai.com/v1", "max_completion_tokens", "images"),
        ("https://r.openai.azure.com/openai/v1", "max_completion_tokens", "images"),
        ("https://openrouter.ai/api/v1", "max_tokens", "chat"),
        ("http://localhost:11434/v1", "max_tokens", "images"),
    ],
)
def test_defaults_follow_the_host(base_url, token_field, image_api):
    entry = OpenAIEntry(kind="openai", base_url=base_url)
    assert (entry.token_limit_field(), entry.image_api(None)) == (token_field, image_api)


def test_a_bearer_key(generate, server):
    generate(key="k-123", entry={"headers": {"OpenAI-Project": "p1"}})
    headers = server.calls[0].headers
    assert (headers["Authorization"], headers["OpenAI-Project"]) == ("Bearer k-123", "p1")


def test_azures_deployment_url_and_header(generate, server):
    url = server.base_url + "/deployments/{model}/?api-version=2025-04-01-preview"
    generate("text", key="k-123", entry={"base_url": url, "auth_header": "api-key"})
    [call] = server.calls
    assert call.path == "deployments/m/1/chat/completions"
    assert call.query == {"api-version": "2025-04-01-preview"}
    assert (call.headers["api-key"], call.headers.get("Authorization")) == ("k-123", None)


@pytest.mark.parametrize("links", [False, True])
def test_images_through_chat(generate, server, links):
    server.always(Reply(images=[picture()], links=links))
    assert generate(api="chat", size="1500x850").images == [picture()]
    fields = server.calls[0].fields
    assert fields["modalities"] == ["image", "text"]
    assert fields["image_config"] == {"aspect_ratio": "16:9"}


def test_an_image_in_markdown_or_in_wrapped_base64(generate, server):
    text = f"Here: ![fox](data:image/png;base64,{base64.b64encode(picture()).decode()})"
    wrapped = base64.encodebytes(picture()).decode().rstrip("=\n")
    server.script(choice(message={"content": text}), Reply(json={"data": [{"b64_json": wrapped}]}))
    assert generate(api="chat").images == generate().images == [picture()]


def test_a_cut_off_text_is_kept_with_a_warning(generate, server):
    server.always(choice(finish_reason="length"))
    answer = generate("text")
    assert (answer.texts, answer.warnings) == (
        ["some"],
        ["the text was cut off at the token limit"],
    )


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (error(429, type="insufficient_quota"), "quota"),
        (error(429, code="credit_balance_exhausted"), "quota"),
        (error(429, code="project_spend_limit_exceeded"), "quota"),
        (error(429, code="organization_usage_limit_exceeded"), "quota"),
        (error(400, code="billing_hard_limit_reached", type="invalid_request_error"), "quota"),
        (error(429, code="billing_not_active"), "quota"),
        (error(402, code=402), "quota"),
        (error(402, code=402, metadata={"reason": "in_flight_budget_exhausted"}), "rate_limited"),
        (error(429, code="rate_limit_exceeded"), "rate_limited"),
        (error(429, message="Request too large for m on tokens per min"), "invalid_request"),
        (error(401, code="invalid_api_key"), "unauthorized"),
        (error(403), "unauthorized"),
        (error(400, code="model_not_found"), "model_not_found"),
        (error(403, code="model_not_found"), "model_not_found"),
        (error(404, code="DeploymentNotFound"), "model_not_found"),
        (error(400, code=400, availability={"code": "model_not_found"}), "model_not_found"),
        (Reply(status=404, json={"error": "model 'x' not found"}), "model_not_found"),
        (error(400, code="moderation_blocked"), "content_policy"),
        (error(400, code="content_policy_violation"), "content_policy"),
        (error(400, code="content_filter"), "content_policy"),
        (error(400, innererror={"code": "ResponsibleAIPolicyViolation"}), "content_policy"),
        (error(403, code=403, metadata={"reasons": ["violence"]}), "content_policy"),
        (error(403, code=403, metadata={"error_type": "refusal"}), "content_policy"),
        (choice(finish_reason="content_filter"), "content_policy"),
        (choice(message={"content": None, "refusal": "I cannot"}), "content_policy"),
        (error(200, code=429), "rate_limited"),
        (choice(finish_reason="error", error={"code": 402, "message": "no"}), "quota"),
        (choice(finish_reason="error"), "unavailable"),
        *((error(status), "unavailable") for status in (408, 409, 500, 503, 529)),
        (Reply(status=502, body=b"<html>\xff Bad Gateway</html>"), "unavailable"),
        (Reply(status=503, body=b""), "unavailable"),
        *((error(status), "invalid_request") for status in (400, 413, 422)),
        (Reply(status=422, json={"detail": [{"msg": "field required"}]}), "invalid_request"),
        (Reply(body=b"<html>Welcome</html>"), "bad_output"),
        (Reply(json={"choices": [7]}), "bad_output"),
        (Reply(json={"choices": []}), "no_output"),
        (choice(message={"content": ""}, finish_reason="length"), "no_output"),
    ],
)
def test_errors_are_classed_by_body_first(generate, server, reply, code):
    server.always(reply)
    assert failure_of(generate, "text").code == code
    assert len(server.calls) == 1


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"data": []}, "no_output"),
        ({"data": [{"b64_json": "a"}]}, "bad_output"),
        ({}, "bad_output"),
    ],
)
def test_a_200_without_an_image_is_no_success(generate, server, body, code):
    server.always(Reply(json=body))
    failure = failure_of(generate)
    assert (failure.code, failure.billed) == (code, "maybe")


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


def test_a_key_follows_no_redirect(generate, server, simulator):
    elsewhere = simulator.provider("elsewhere")
    server.always(
        Reply.error(307, headers={"Location": f"{elsewhere.base_url}/images/generations"})
    )
    failure = failure_of(generate, key="k-123", entry={"auth_header": "api-key"})
    assert "redirects are not followed" in failure.message
    assert elsewhere.calls == []


def test_one_bad_image_does_not_cost_the_others(generate, server):
    good = {"b64_json": base64.b64encode(picture()).decode()}
    server.always(Reply(json={"data": [good, {"b64_json": "a"}, good]}))
    assert generate(n=3).images == [picture()] * 2


def test_only_an_encoding_that_inflates_within_bounds_is_read(generate, server):
    once = gzip.compress(b'{"choices": [{"message": {"content": "zipped"}}]}')
    server.script(
        Reply(body=once, headers={"Content-Encoding": "gzip"}),
        Reply(body=gzip.compress(once), headers={"Content-Encoding": "gzip, gzip"}),
    )
    assert generate("text").texts == ["zipped"]
    assert "encoding" in failure_of(generate, "text").message


def test_an_oversized_answer_is_refused(generate, server):
    server.always(Reply(text="x" * 17_000_000))
    assert failure_of(generate, "text").message == "the answer is larger than 16 MB"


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
            other.provider("files").always(Reply(body=picture()))
            yield other.provider("files")

    @pytest.fixture
    def allowed(self, files):
        return {"download_hosts": [files.base_url.split("/")[2]]}

    def link_to(self, server, url):
        server.script(Reply(json={"data": [{"url": url}]}))

    @pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"])
    def test_a_private_address_is_not_fetched(self, generate, server, files, host):
        self.link_to(server, files.base_url.replace("127.0.0.1", host) + "/a.png?sig=abc")
        failure = failure_of(generate)
        assert "download_hosts" in failure.message
        assert "sig=" not in failure.message
        assert files.calls == []

    def test_nor_is_it_after_a_redirect(self, generate, server, files):
        self.link_to(server, f"{server.base_url}/a.png")
        server.script(Reply.error(302, headers={"Location": f"{files.base_url}/a.png"}))
        assert "download_hosts" in failure_of(generate).message
        assert files.calls == []

    def test_only_http_is_fetched(self, generate, server, tmp_path):
        (tmp_path / "a.png").write_bytes(picture())
        self.link_to(server, (tmp_path / "a.png").as_uri())
        assert failure_of(generate).message == "the image link is not an HTTP URL"

    def test_a_failed_download_is_repeated_alone_with_no_key(
        self, generate, server, files, allowed
    ):
        self.link_to(server, f"{files.base_url}/a.png")
        files.script(Reply.error(503), Reply(body=picture(), hang_up="midway"))
        assert generate(key="k-123", entry=allowed).images == [picture()]
        assert (len(server.calls), len(files.calls)) == (1, 3)
        assert not any("k-123" in str(call.headers) for call in files.calls)

    def test_an_expired_link_is_a_lost_answer(self, generate, server, files, allowed):
        self.link_to(server, f"{files.base_url}/a.png")
        files.always(Reply.error(403))
        assert failure_of(generate, entry=allowed).lost

    def test_a_download_has_a_size_cap(self, generate, server, files, allowed):
        self.link_to(server, f"{files.base_url}/a.png")
        files.always(Reply(body=bytes(50_000_001)))
        assert failure_of(generate, entry=allowed).message == "the answer is larger than 50 MB"

    def test_a_public_host_is_reached_at_the_checked_address(
        self, generate, server, files, monkeypatch
    ):
        monkeypatch.setattr("orchestrator.providers.download.is_public", lambda address: True)
        self.link_to(server, files.base_url.replace("127.0.0.1", "localhost") + "/a.png")
        assert generate().images == [picture()]
        assert files.calls[0].headers["Host"].startswith("localhost:")


def test_which_addresses_are_public():
    private = ["10.0.0.1", "100.64.0.1", "169.254.0.1", "0.0.0.0", "224.0.0.1", "::1", "fd00::1"]
    disguised = ["::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::a00:1"]
    public = ["93.184.215.14", "2606:2800::1", "64:ff9b::5db8:d70e"]
    assert list(filter(is_public, private + disguised + public)) == public
