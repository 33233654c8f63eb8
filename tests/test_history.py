"""The earlier messages of a chat."""

import pytest

from orchestrator import InvalidRequest
from tests.support.samples import picture, routes, run, story

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]


def test_it_goes_only_to_members_that_take_it(sandbox):
    sandbox.apply(routes("a, model = 'o/m'", "b, tier = 1", a='kind = "replicate"'))
    assert story(run(sandbox, history=[])) == [("a", "succeeded")]
    assert story(run(sandbox, history=CHAT)) == [("b", "succeeded")]


def test_a_budget_reserves_for_it(sandbox, client):
    sandbox.apply(routes("a, cost_per_million_tokens = { input = 1e6, output = 0 }"))
    long = [{"role": "user", "content": "x" * 5000}]
    plain, chat = (client.estimate([{"prompt": "x", "history": h}]).most for h in ([], long))
    assert chat - plain >= 5000


@pytest.mark.parametrize(
    ("history", "words"),
    [
        ("Hi", "a list of messages"),
        (["Hi"], r"history\[0\] must have the role"),
        ([*CHAT, {"role": "system", "content": "x"}], r"history\[2\] must have the role"),
        ([{"role": "user", "content": ["x"]}], "text as content"),
        ([{"role": "user", "content": " "}], "is empty"),
        ([CHAT[0] | {"name": "Ann"}], "may have only"),
        ([CHAT[0] | {"inputs": "1"}], "must count"),
        ([CHAT[0] | {"inputs": None}], "must count"),
        ([CHAT[1] | {"inputs": 1}], "must count"),
        ([CHAT[0] | {"inputs": 2}], "more inputs than the job has"),
    ],
)
def test_a_bad_one_is_refused(client, history, words):
    with pytest.raises(InvalidRequest, match=words):
        client.enqueue("x", route="text", history=history, inputs=[picture()])


def test_a_file_of_jobs_takes_it_and_keeps_a_story_as_a_note(cli, client):
    rows = 'prompt,history,story\nx,"[{""role"": ""user"", ""content"": ""Hi""}]",9\n'
    cli("enqueue", "--route", "text", "--file", "-", input=rows)
    [job] = client.list()
    assert (job.params, job.metadata) == ({"history": CHAT[:1]}, {"story": "9"})
