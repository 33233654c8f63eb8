import os
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from tests.size_limits.capped import capped

PROMPT, BATCH = "longer than 1,000,000 characters", "at most 500,000 jobs and 200 MB"
PARAMS, METADATA = "params is larger than 1000000 bytes", "metadata is larger than 65536 bytes"
BYTES, PIXELS = "larger than 50 MB", "over 80 megapixels"

# The method, the megabytes that it may use, its arguments, and the words of the refusal.
CALLS = [
    ("enqueue", 50, "prompt=HUGE", PROMPT),
    ("enqueue", 50, "owner=HUGE", "owner must have 1 to 256"),
    ("enqueue", 50, "owner=[HUGE]", "owner must be text"),
    ("enqueue", 50, "key=HUGE", "key must have 1 to 256"),
    ("enqueue", 50, "route=HUGE", "unknown route"),
    ("enqueue", 50, "priority=HUGE", "priority must be"),
    ("enqueue", 50, "system=HUGE", PARAMS),
    ("enqueue", 50, "params={HUGE: 1}", PARAMS),
    ("enqueue", 50, "history=[{'role': 'user', 'content': 'x' * 1000}] * MB", PARAMS),
    ("enqueue", 50, "params={'a': doubled(30)}", PARAMS),
    ("enqueue", 50, "params=nested(5000)", "params is nested deeper than 32"),
    ("enqueue", 50, "metadata={'a': [[]] * 20 * MB}", METADATA),
    ("enqueue", 50, "metadata=nested(5000)", "metadata is nested deeper than 32"),
    ("enqueue", 50, "inputs=['small.png'] * MB", "at most 16 inputs"),
    ("enqueue", 200, "inputs=['sparse']", BYTES),
    ("enqueue", 200, "inputs=['/dev/zero'] * 16", BYTES),
    ("enqueue", 200, "inputs=[open('/dev/zero', 'rb')] * 16", BYTES),
    ("enqueue", 200, "inputs=[memoryview(mmap(-1, 2000 * MB))]", BYTES),
    ("enqueue", 200, "inputs=['small.png'], mask='sparse'", BYTES),
    ("enqueue", 200, "inputs=['bomb.png']", PIXELS),
    ("enqueue", 200, "inputs=['bomb.gif']", PIXELS),
    ("enqueue", 200, "inputs=['bomb.jpeg']", PIXELS),
    # libvips reserves a WebP's canvas with its header, but touches none of it.
    ("enqueue", 1200, "inputs=['bomb.webp']", PIXELS),
    ("enqueue", 200, "inputs=['small.png'], mask='bomb.png'", PIXELS),
    ("enqueue_many", 400, "requests=repeat({'prompt': 'a fox'})", BATCH),
    ("enqueue_many", 300, "requests=repeat({'prompt': 'x' * MB})", BATCH),
    ("enqueue_many", 300, "requests=repeat({'prompt': '\\N{FOX FACE}' * MB})", BATCH),
    ("enqueue_many", 50, "requests=[{'prompt': HUGE}] * 5", PROMPT),
    ("set_limits", 50, "owner='o', daily_budget='1e999999999'", "from 0 to 1,000,000,000"),
    ("set_limits", 50, "owner='o', max_running=10**100", "from 0 to 1,000,000,000"),
]
# The values are in a table before the cap, and `huge` has 50 MB. JSON is measured as its text.
STATEMENTS = [
    (80, "prompt => huge", PROMPT),
    (80, "prompt => 'a fox', owner => huge", "owner must have 1 to 256"),
    (80, "prompt => 'a fox', key => huge", "key must have 1 to 256"),
    (300, "prompt => 'a fox', params => wide", PARAMS),
    (300, "prompt => 'a fox', metadata => wide", METADATA),
    (50, "prompt => 'a fox', params => deep", "params is nested deeper than 32"),
    (50, "prompt => 'a fox', params => numbers", "params holds a number that is too large"),
]


@pytest.fixture(scope="module")
def caller(commands):
    with subprocess.Popen(
        [sys.executable, "-m", "tests.size_limits.caller"],
        cwd=commands.cwd,
        env=os.environ | commands.env | {"PYTHONPATH": str(Path(__file__).parents[2])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process


@pytest.fixture(scope="module")
def connection(sandbox):
    with psycopg.connect(sandbox.database_url, autocommit=True) as connection:
        connection.execute("""
            CREATE TEMPORARY TABLE given AS
            SELECT huge, jsonb_build_object('a', huge) AS wide,
                   (repeat('{"a":', 3000) || '1' || repeat('}', 3000))::jsonb AS deep,
                   ('{"a": [' || repeat('1e100000,', 10000) || '1]}')::jsonb AS numbers
            FROM repeat('x', 50000000) huge""")
        yield connection


@pytest.mark.parametrize(("method", "megabytes", "arguments", "words"), CALLS)
def test_the_library(caller, method, megabytes, arguments, words):
    print(method, megabytes, arguments, file=caller.stdin, flush=True)
    answer = caller.stdout.readline()
    assert answer.startswith("InvalidRequest") and words in answer and len(answer) < 300


@pytest.mark.parametrize(("megabytes", "arguments", "words"), STATEMENTS)
def test_sql(connection, megabytes, arguments, words):
    with (
        capped(connection.info.backend_pid, megabytes),
        pytest.raises(psycopg.errors.InvalidParameterValue, match=words),
    ):
        connection.execute(f"SELECT orchestrator.enqueue('text', {arguments}) FROM given")
