"""Small routes files and images."""

import io
import os
from collections import Counter
from pathlib import Path

from PIL import Image


def routes(*members, kind="text", route="", extra="", **providers):
    """One route, `main`. A member is a provider's name, then any more of its entry after a comma.

    A keyword argument adds lines to the provider of that name.
    """
    names = dict.fromkeys(member.partition(",")[0] for member in members)
    tables = []
    for name in names:
        lines = providers.get(name, "")
        url = "" if "base_url" in lines else f'base_url = "{{simulator}}/{name}/v1"'
        protocol = "" if "kind =" in lines else 'kind = "openai"'
        tables.append(f"[providers.{name}]\n{protocol}\n{url}\n{lines}\n")
    entries = ", ".join(map(_member, members))
    return (
        f'{"".join(tables)}[routes.main]\nkind = "{kind}"\n{route}\nmembers = [{entries}]\n{extra}'
    )


def _member(member):
    name, comma, more = member.partition(",")
    model = "" if "model" in more else ', model = "m"'
    return f'{{ provider = "{name}"{model}{comma}{more} }}'


def encode(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def picture(colour="red", size=(64, 48), format="PNG"):
    return encode(Image.new("RGB", size, colour), format)


def left_half_mask(size=(64, 48)):
    mask = Image.new("L", size)
    mask.paste(255, (0, 0, size[0] // 2, size[1]))
    return encode(mask)


def opened(data):
    return Image.open(io.BytesIO(data))


def stored_files(sandbox):
    root = Path(sandbox.storage_url)
    # Unlike rglob, this walks on where a worker has just removed a folder.
    paths = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
    return sorted(str(path.relative_to(root)) for path in paths)


def story(job):
    """Each attempt as its provider, and its error's code or else its outcome."""
    return [(a.provider, a.error.code if a.error else a.outcome) for a in job.attempts]


def run(sandbox, prompt="a fox", **options):
    """Enqueue one job, and carry it as far as it goes."""
    return sandbox.worker().process_one(sandbox.client.enqueue(prompt, **options).id)


def owner_entry(name="default", **limits):
    return f"[owners.{name}]\n" + "".join(f"{key} = {value}\n" for key, value in limits.items())


def statuses(client, **scope):
    return Counter(job.status for job in client.list(limit=10_000, **scope))


def enqueue(client, count, **options):
    return [
        job.id
        for job in client.enqueue_many({"prompt": f"job {n}", **options} for n in range(count))
    ]
