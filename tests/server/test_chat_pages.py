"""A chat's earlier messages are shown as a conversation."""

from tests.support.dashboard import Visitor

CHAT = [
    {"role": "user", "content": "<b>Hi</b>"},
    {"role": "assistant", "content": "Hello.\nAsk away."},
]


def test_on_the_dashboard(served, client):
    job = client.enqueue("a fox", route="text", history=CHAT * 30, max_tokens=77)
    with Visitor(served.url) as admin:
        admin.log_in(served.key())
        page = admin.page(f"/jobs/{job.id}")
    assert page.count("<dt>Assistant</dt>") == page.count("&lt;b&gt;Hi&lt;/b&gt;") == 25
    assert "10 more messages" in page
    assert "<dt>max_tokens</dt>" in page
    assert "<dt>history</dt>" not in page


def test_in_the_timeline(client, cli):
    shown = cli("show", client.enqueue("a fox", route="text", history=CHAT * 6).id).stdout
    assert "2 earlier messages" in shown
    assert "User        <b>Hi</b>\nAssistant   Hello. Ask away.\nPrompt      a fox\n\n" in shown
