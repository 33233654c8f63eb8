"""OpenAI's own client, with only its base URL and key changed."""

import asyncio
import base64
from functools import partial

import httpx
import openai
import pydantic
import pytest
from PIL import Image

from orchestrator.testing import Gate, Reply
from tests.support.processes import until
from tests.support.samples import encode, opened, owner_entry, picture, routes, story

HELLO = [{"role": "user", "content": "Hello"}]
TEXT = "One two three four five six seven eight nine ten eleven twelve."


def test_models_are_the_routes(ai):
    assert [(model.id, model.kind) for model in ai.models.list()] == [
        ("image", "image"),
        ("text", "text"),
    ]
    assert ai.models.retrieve("text").id == "text"


def test_images_come_as_bytes_and_as_links(ai, client, working):
    both = ai.images.generate(prompt="a fox", n=2, size="512x256", quality="auto", user="u9")
    job = client.get(both._request_id, owner="ann")
    stored = list(map(client.read, job.outputs))
    assert [base64.b64decode(image.b64_json) for image in both.data] == stored
    assert [httpx.get(image.url).content for image in both.data] == stored
    assert (both.size, job.metadata) == ("512x256", {"user": "u9"})
    [link] = ai.images.generate(model="image", prompt="a fox", response_format="url").data
    [data] = ai.images.generate(model="image", prompt="a fox", response_format="b64_json").data
    assert (link.b64_json, data.url) == (None, None)


def test_an_edit_changes_what_its_mask_leaves_transparent(ai, sandbox, working):
    mask = Image.new("RGBA", (64, 48), "white")
    mask.paste((9, 99, 200, 0), (0, 0, 16, 48))
    red, blue = picture("red"), picture("blue")
    ai.images.edit(model="image", prompt="a hat", image=[red, blue], mask=encode(mask), n=2)
    link = {"image_url": f"data:image/png;base64,{base64.b64encode(red).decode()}"}
    ai.post("/images/edits", body={"prompt": "a hat", "images": [link]}, cast_to=object)

    in_a_form, in_json = (call.asked for call in sandbox.provider.calls)
    assert (in_a_form.inputs, in_a_form.n, in_json.inputs) == ([red, blue], 2, [red])
    assert opened(in_a_form.mask).convert("L").getbbox() == (0, 0, 16, 48)
    with pytest.raises(openai.BadRequestError, match="no transparent area"):
        ai.images.edit(model="image", prompt="a hat", image=red, mask=picture("white"))


@pytest.mark.parametrize("kind", ["openai", "anthropic", "gemini"])
def test_a_chat_keeps_its_turns_and_their_images(ai, sandbox, working, kind):
    sandbox.apply(routes("a", a=f'kind = "{kind}"'))
    server = sandbox.simulator.provider("a")
    server.always(Reply(text=TEXT))
    image = {"url": f"data:image/png;base64,{base64.b64encode(picture()).decode()}"}
    messages = [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "This?"},
                {"type": "image_url", "image_url": image},
            ],
        },
    ]
    first = ai.chat.completions.create(model="main", messages=messages, top_p=1, stop=None)
    messages += [first.choices[0].message, first.choices[0].message.model_dump() | HELLO[0]]
    second = ai.chat.completions.create(model="main", messages=messages, max_completion_tokens=50)

    asked = server.calls[-1].asked
    assert (asked.system, asked.prompt, asked.max_tokens) == ("Be brief.", "Hello", 50)
    assert asked.history == [
        {"role": "user", "content": "This?"},
        {"role": "assistant", "content": TEXT},
    ]
    turns = server.calls[-1].fields.get("messages") or server.calls[-1].fields["contents"]
    assert ["image/png" in str(turn) for turn in turns[-3:]] == [True, False, False]
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (TEXT, "stop")
    assert second.usage.total_tokens > second.usage.completion_tokens > 0


def test_a_text_that_is_cut_off_says_so(ai, sandbox, working):
    choice = {"message": {"content": "One tw"}, "finish_reason": "length"}
    sandbox.provider.always(Reply(json={"choices": [choice]}))
    whole = ai.chat.completions.create(model="text", messages=HELLO)
    *_, last = ai.chat.completions.create(model="text", messages=HELLO, stream=True)
    assert (whole.choices[0].finish_reason, last.choices[0].finish_reason) == ("length", "length")
    assert whole.usage is None


def test_a_stream_comes_as_it_is_written_after_an_unseen_failover(ai, sandbox, working):
    sandbox.apply(routes("a", "b, tier = 1"))
    sandbox.simulator.provider("a").always(Reply.error(503))
    sandbox.simulator.provider("b").always(Reply(text=TEXT, stream_gate=(gate := Gate())))
    options = {"include_usage": True}
    with ai.chat.completions.stream(
        model="main", messages=HELLO, n=2, stream_options=options
    ) as stream:
        early = next(event for event in stream if event.type == "content.delta")
        gate.open()
        whole = stream.get_final_completion()
    assert TEXT.startswith(early.delta) and early.delta != TEXT
    assert [(c.message.role, c.message.content) for c in whole.choices] == [("assistant", TEXT)] * 2
    assert whole.usage.completion_tokens > 0


def test_a_stream_that_breaks_is_an_error_and_buys_no_more(ai, sandbox, client, sql, working):
    sandbox.apply(routes("a", "b, tier = 1"))
    gate = Gate()
    sandbox.simulator.provider("a").always(Reply(text=TEXT, stream_gate=gate, hang_up="quietly"))
    stream = ai.chat.completions.create(model="main", messages=HELLO, stream=True)
    until(lambda: sql("SELECT 1 FROM orchestrator.leases WHERE is_last"))
    gate.open()
    with pytest.raises(openai.APIError, match="discard the text"):
        list(stream)
    [job] = client.list()
    assert (job.status, story(job)) == ("failed", [("a", "bad_output")])


def test_images_between_texts_keep_their_places(ai, sandbox, working):
    link = {"url": f"data:image/png;base64,{base64.b64encode(picture()).decode()}"}
    image = {"type": "image_url", "image_url": link}
    content = [{"type": "text", "text": "Cat:"}, image, {"type": "text", "text": "Dog:"}, image]
    ai.chat.completions.create(model="text", messages=[{"role": "user", "content": content}])
    assert sandbox.provider.calls[0].prompt == "Cat:\n[image 1]\nDog:\n[image 2]"


def test_a_parsed_answer_can_be_sent_back_by_the_async_client(ai, sandbox, working):
    class Fox(pydantic.BaseModel):
        name: str

    async def talk():
        async with openai.AsyncOpenAI(base_url=ai.base_url, api_key=ai.api_key) as chat:
            ask = partial(chat.chat.completions.parse, model="main", response_format=Fox)
            said = (await ask(messages=HELLO)).choices[0].message
            return (
                (await ask(messages=[*HELLO, said.model_dump(warnings=False), *HELLO]))
                .choices[0]
                .message
            )

    sandbox.apply(routes("a", route='allow_params = ["response_format"]'))
    sandbox.simulator.provider("a").always(Reply(text='{"name": "Rex"}'))
    assert asyncio.run(talk()).parsed == Fox(name="Rex")


def test_a_number_in_a_form_stays_a_number(ai, sandbox, client, working):
    sandbox.apply(routes("a", kind="image", route='allow_params = ["strength", "style"]'))
    more = {"strength": 0.5, "style": "007", "input_fidelity": "low"}
    ai.images.edit(prompt="12", image=picture(), extra_body=more)
    assert [(job.prompt, job.params) for job in client.list()] == [
        ("12", {"strength": 0.5, "style": "007"})
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "raised", "code"),
    [
        (Reply.error(400, message="private"), openai.BadRequestError, "invalid_request"),
        (Reply.error(400, "content_policy_violation"), openai.BadRequestError, "content_policy"),
        (Reply.error(503, message="private"), openai.InternalServerError, "failover_exhausted"),
    ],
)
def test_a_failed_job_raises_and_is_not_repeated(
    ai, sandbox, sql, working, reply, raised, code, stream
):
    sandbox.apply(routes("a", route="max_failover = 0"))
    sandbox.simulator.provider("a").always(reply)
    with pytest.raises(raised) as caught:
        ai.chat.completions.create(model="main", messages=HELLO, stream=stream)
    assert caught.value.code == code and "private" not in caught.value.message
    assert sandbox.client.get(caught.value.request_id).status == "failed"
    assert len(sandbox.simulator.provider("a").calls) == 1
    assert sql("SELECT 1 FROM orchestrator.unanswered") == []


def test_refusals_have_their_exception_types(ai, sandbox, served):
    with pytest.raises(openai.AuthenticationError):
        ai.with_options(api_key="sk-other").models.list()
    with pytest.raises(openai.NotFoundError, match="did you mean 'text'"):
        ai.chat.completions.create(model="txt", messages=HELLO)
    with pytest.raises(openai.BadRequestError, match="makes images"):
        ai.chat.completions.create(model="image", messages=HELLO)
    with pytest.raises(openai.NotFoundError):
        ai.embeddings.create(model="text", input="x")
    for limit in ({"max_queued": 0}, {"daily_budget": 0}):
        sandbox.apply(routes("a, cost = 1", extra=owner_entry(**limit)))
        with pytest.raises(openai.RateLimitError):
            ai.with_options(max_retries=0).chat.completions.create(model="main", messages=HELLO)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"logprobs": True}, "logprobs"),
        ({"top_p": 0.5}, "allow_params"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]}, "must end with"),
        ({"messages": [*HELLO, {"role": "system", "content": "x"}, *HELLO]}, "only at their start"),
        ({"messages": [{"role": "tool", "content": "x", "tool_call_id": "1"}]}, "role"),
        ({"messages": [HELLO[0] | {"name": "Ann"}]}, "messages.0.name"),
        ({"messages": [{"role": "user", "content": [{"type": "file", "file": {}}]}]}, "messages.0"),
        (
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [
                            {"type": "image_url", "image_url": {"url": "http://127.0.0.1/a"}}
                        ],
                    }
                ]
            },
            "not fetched",
        ),
    ],
)
def test_what_is_unsupported_is_refused(ai, client, more, named):
    with pytest.raises(openai.BadRequestError, match=named):
        ai.chat.completions.create(**{"model": "text", "messages": HELLO} | more)
    assert client.list() == []


def test_a_route_passes_on_what_it_allows(ai, sandbox, working):
    sandbox.apply(routes("a", route='allow_params = ["top_p", "stop", "tools"]'))
    ai.chat.completions.create(model="main", messages=HELLO, top_p=1, stop=["\n"], tools=[])
    [call] = sandbox.simulator.provider("a").calls
    assert (call.fields["top_p"], call.fields["stop"], "tools" in call.fields) == (1, ["\n"], False)
