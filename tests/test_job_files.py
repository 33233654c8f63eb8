"""Files of jobs, as people really save them."""

import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InvalidRequest
from orchestrator.cli.job_file import read_jobs

EXPECTED = [
    {"prompt": 'a "red" fox, sitting; é', "key": "007", "params": {"size": "64x32", "n": 2}},
    {"prompt": "two\nlines", "key": "b"},
]
CLEAN = 'prompt,key,size,n\n"a ""red"" fox, sitting; é",007,64x32,2\n"two\nlines",b,,\n'
ROWS = list(csv.reader(io.StringIO(CLEAN)))


def table(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="jobs.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_jobs(tmp_path / name, allowed_params=["background", "outputFormat"])

    return read


SAME = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "windows lines": CLEAN.replace("\n", "\r\n"),
    "old mac lines": CLEAN.replace("\n", "\r"),
    "semicolons": table(ROWS, ";"),
    "tabs": table(ROWS, "\t"),
    "bars": table(ROWS, "|"),
    "separator line": "sep=;\n" + table(ROWS, ";"),
    "title": "Spring prompts, draft 2\n\n" + CLEAN,
    "title called prompts": "Prompts,,,\n,,,\n" + CLEAN,
    "heading case": CLEAN.replace("prompt,key,size,n", " Prompt , KEY,--size,N"),
    "empty rows": CLEAN.replace("\n", "\n,,,\n\n", 1) + ",,,\n \n",
    "empty columns": table([["", *row, "", ""] for row in ROWS]),
    "header again, turned round": table([*ROWS[:2], ROWS[0][::-1], ROWS[2][::-1]]),
    "short rows": CLEAN.replace("b,,", "b"),
    "header again": table([*ROWS[:2], ROWS[0], ROWS[2]]),
    "code block": f"```csv\n{CLEAN}```\n",
    "typed values": CLEAN.replace("64x32,2", " 64 \u00d7 32 ,2.0"),
}


@pytest.mark.parametrize("variant", SAME)
def test_a_saved_variant_reads_like_the_clean_file(read, variant):
    file = read(SAME[variant])
    assert (list(file.requests.values()), file.problems) == (EXPECTED, {})


def test_a_row_of_totals_is_not_bought(read):
    assert "row of totals" in read("prompt,n\na fox,1\ntotal,1\na hare,1\nTotal,3\n").problems[5]
    assert read("prompt\ntotal\na hare\n").problems == {}


def test_rows_are_named_by_the_line_they_start_on(read):
    assert list(read("Title\n\n" + CLEAN + "\nlast,c,,\n").requests) == [4, 5, 8]


def test_a_column_of_notes_is_kept_as_metadata(read):
    file = read("SKU,prompt,Notes\n007,a fox,\n008,a hare,urgent\n")
    assert file.notes == ["sku", "notes"]
    assert file.requests == {
        2: {"prompt": "a fox", "metadata": {"sku": "007"}},
        3: {"prompt": "a hare", "metadata": {"sku": "008", "notes": "urgent"}},
    }


def test_a_row_without_a_key_among_keyed_rows_is_named(read):
    assert list(read("key,prompt\na,fox\n,wolf\n").problems) == [3]


def test_row_numbers_from_pandas_and_a_parameter_in_mixed_case(read):
    assert read(",Prompt:,param.OUTPUTFORMAT\n0,fox,png\n").requests == {
        2: {"prompt": "fox", "metadata": {"row": "0"}, "params": {"outputFormat": "png"}}
    }


def test_json_is_never_taken_for_prompts(read):
    assert read('{ "prompt": "fox" }', "a.txt").requests == {1: {"prompt": "fox"}}
    assert list(read('[\n{"prompt": "fox"}\n]', "a.txt").problems) == [1, 3]


def test_tab_separated_text_is_a_table(read):
    assert list(read(table(ROWS, "\t"), "jobs.txt").requests.values()) == EXPECTED


def test_one_column_keeps_its_commas(read):
    requests = read('Prompt\na fox, red; big\n"a hare, brown"\n').requests
    assert [request["prompt"] for request in requests.values()] == [
        "a fox, red; big",
        "a hare, brown",
    ]


def test_plain_text_is_one_prompt_a_line(read):
    lines = ["fast, prompt, polite service", '"quoted" fox', "prompt", "{braces}", "a\u2028b"]
    requests = read("\n\n".join(lines), "jobs.txt").requests
    assert [request["prompt"] for request in requests.values()] == lines


def test_json_lines(read, tmp_path):
    line = '{"Prompt": "a", "n": 2, "inputs": ["x.png"], "params": {"q": 1}, "metadata": {"o": 1}}'
    file = read(f'{line}\n\n[1]\n{{"promt": "a"}}\n{{"prompt": \n{{"prompt": " "}}', "jobs.jsonl")
    request = {"params": {"n": 2, "q": 1}, "inputs": [tmp_path / "x.png"], "metadata": {"o": 1}}
    assert file.requests == {1: {"prompt": "a", **request}}
    assert list(file.problems) == [3, 4, 5, 6]
    assert "did you mean 'prompt'" in file.problems[4]


def test_every_kind_of_column(read, tmp_path):
    header = "prompt;Input 1;Input 2;mask;Negative Prompt;temperature;param;param.Flag;metadata.SKU"
    file = read(f"{header};seed;priority\na;x.png;/y.png;m.png;1;0,7;q=low;TRUE;007;1,234,567;High")
    params = {"negative_prompt": "1", "temperature": 0.7, "q": "low", "flag": True, "seed": 1234567}
    assert file.requests[2] == {
        "prompt": "a",
        "inputs": [tmp_path / "x.png", Path("/y.png")],
        "mask": tmp_path / "m.png",
        "params": params,
        "metadata": {"SKU": "007"},
        "priority": "high",
    }


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a fox, red,k,1", "a cell has no heading"),
        ('"a fox,k,1\nnext,k2,2', "a quote is out of place"),
        ("a fox,k,1.23457E+11", "seed must be a whole number"),
        ("#N/A,k,1", "the spreadsheet error #N/A"),
        ("a fox,k,1.234", "seed must be a whole number"),
    ],
)
def test_a_doubtful_row_is_named(read, row, message):
    file = read(f"prompt,key,seed\n{row}\n")
    assert file.requests == {}
    assert message in file.problems[2]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("prompt,sead\na,1", "a.csv", "line 1: unknown column 'sead'; did you mean 'seed'"),
        ("prompt,Aspect Ratio\na,1", "a.csv", "name it metadata.aspect_ratio"),
        ("prompt,background\na,1", "a.csv", "name it param.background"),
        ("a bear,1\nprompt,n\nwolf,1", "a.csv", "above the header on line 2 look like jobs"),
        ("a bear\na fox\nprompt\nwolf", "a.csv", "above the header on line 3 look like jobs"),
        ("Prompts\nSKU,Description,Size\nA1,fox,1x1", "a.csv", "line 2 looks like a header"),
        ("key\tpromt\na\tfox", "a.txt", "line 1 looks like a header"),
        (r"{\rtf1\ansi a fox}", "a.rtf", "rich text"),
        ("prompt,key,Key\na,1,2", "a.csv", "'key' appears twice"),
        ("a fox,1\na hare,2", "a.csv", "no header with a `prompt` column"),
        ("prompt\ncafé".encode("cp1252"), "a.csv", "line 2 is not UTF-8"),
        ("prompt\nfox".encode("utf-16"), "a.csv", "not UTF-8"),
        (b"PK", "a.xlsx", "it is a workbook"),
        ("prompt,key\n,\n", "a.csv", "no jobs"),
        ("", "a.txt", "no jobs"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(read, content, name, message):
    with pytest.raises(InvalidRequest, match=message):
        read(content, name)


PROMPTS = st.text(st.sampled_from("ab ,;\t|\"'\né🦊=\\"), min_size=1).map(str.strip).filter(bool)


@given(st.lists(PROMPTS, min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_prompt_survives_a_spreadsheet(tmp_path_factory, prompts, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(table([["key", "prompt"], *enumerate(prompts)], separator).encode())
    assert [request["prompt"] for request in read_jobs(path).requests.values()] == prompts
