import pytest

from tests.size_limits.capped import capped
from tests.size_limits.oversized import MB
from tests.support.samples import routes

ENQUEUE = "enqueue --route image"
JOBS, ROUTES = f"{ENQUEUE} --file given", "apply given"
URL = 'base_url = "http://127.0.0.1:1"'
COMFYUI = f'kind = "comfyui"\n{URL}'

# The command, the megabytes that it may use, the file `given`, and the words of the refusal.
COMMANDS = {
    "a huge image": (f"{ENQUEUE} fox --input sparse", 350, None, "larger than 50 MB"),
    "a bomb": (f"{ENQUEUE} fox --input bomb.png", 350, None, "over 80 megapixels"),
    "endless jobs": (f"{ENQUEUE} --file /dev/zero", 400, None, "larger than 200 MB"),
    "many jobs": (JOBS, 500, lambda: "ab\n" * 20 * MB, "more than 500,000 jobs"),
    "one long line": (JOBS, 500, lambda: "prompt,key\n" + "ab," * 30 * MB, "line 2 is longer"),
    "many columns": (
        JOBS,
        300,
        lambda: "prompt," + ",".join(f"z{n}" for n in range(MB)) + "\na fox",
        "more than 1,000 columns",
    ),
    "deep metadata": (JOBS, 300, lambda: '{"metadata":' * MB, "expected one JSON object"),
    "huge routes": ("apply sparse", 300, None, "larger than 5 MB"),
    "deep routes": (ROUTES, 300, lambda: "a = " + "[" * MB, "nested too deeply"),
    "many members": (ROUTES, 300, lambda: routes(*["a"] * 10_000, a=URL), "at most 100 items"),
    "a price": (ROUTES, 300, lambda: routes("a, cost = 1e300", a=URL), "equal to 1000000000"),
    "a fine price": (ROUTES, 300, lambda: routes("a, cost = '1e-999999'", a=URL), "12 decimal"),
    "a huge workflow": (
        ROUTES,
        300,
        lambda: routes('a, workflow = "sparse"', kind="image", a=COMFYUI),
        "larger than 2 MB",
    ),
}


@pytest.mark.parametrize("case", COMMANDS)
def test_a_command(commands, case):
    arguments, megabytes, content, words = COMMANDS[case]
    (commands.cwd / "given").write_text(content() if content else "")
    process = commands.start(*arguments.split())
    with capped(process.popen.pid, megabytes):
        code = process.exit_code()
    said = "".join(process.lines)
    assert code == 2 and words in said and len(said) < 1000, said[-1000:]


def test_a_key_file(sandbox, commands):
    sandbox.apply(routes("a", a=f'api_key_file = "{commands.cwd}/sparse"'))
    process = commands.start("generate", "a fox")
    with capped(process.popen.pid, 2000):
        assert process.exit_code() == 1
    assert "too large to be a key" in "".join(process.lines)
