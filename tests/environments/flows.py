"""What several of these tests do, whatever the environment."""

import json
from base64 import b64encode

import httpx

TEXT = "One two three four five six seven eight."
SECRET = f"whsec_{b64encode(bytes(range(32))).decode()}"
JOBS = "/v1/generations"


def webhook_entry(receiver):
    return f"[webhooks.app]\nurl = '{receiver.url}/app'\nsecret_env = 'HOOK_SECRET'\n"


def http_client(url, key):
    return httpx.Client(base_url=url, headers={"authorization": f"Bearer {key.secret}"}, timeout=60)


def events_of(response):
    lines = response.raise_for_status().iter_lines()
    return (json.loads(line[5:]) for line in lines if line.startswith("data: {"))


def streamed_text(http, job_id, on_text=lambda: None):
    text = ""
    with http.stream("GET", f"{JOBS}/{job_id}/events") as response:
        for event in events_of(response):
            if event["type"] == "text":
                text += event["text"]
                on_text()
    assert event["job"]["status"] == "succeeded"
    return text


def streamed_chat(http, route):
    body = {"model": route, "messages": [{"role": "user", "content": "a fox"}], "stream": True}
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        choices = (choice for chunk in events_of(response) for choice in chunk["choices"])
        return "".join(choice["delta"].get("content") or "" for choice in choices)


def followed_text(client, job_id, on_text=lambda: None):
    text = ""
    for event in client.events(job_id, 60):
        if event.type == "text":
            text += event.text
            on_text()
    assert event.job.status == "succeeded"
    return text
