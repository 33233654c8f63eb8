"""Reads a file of jobs: a table as spreadsheets save it, JSON Lines, or one prompt a line."""

import csv
import json
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator.cli import fields
from orchestrator.cli.header import Header, find_header
from orchestrator.domain.errors import InvalidRequest
from orchestrator.domain.request import MAX_BATCH_BYTES, MAX_BATCH_JOBS

# A line has room for the longest prompt and parameters, with each character as an escape of JSON.
MAX_LINE_LENGTH, MAX_COLUMNS = 20_000_000, 1000
_LINE = re.compile(r".*\n|.+")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_FORMULA_ERRORS = {"#n/a", "#ref!", "#value!", "#name?", "#div/0!", "#num!", "#spill!", "#error!"}
_FENCED = re.compile(r"(\s*\n|)```\w*+[^\S\n]*+(\n(?:.*\n)?)```\w*+\s*+", re.DOTALL)
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_STARTS_AS_JSON = re.compile(r'\[?\s*\{\s*"|[\[{]$')

Cells = list[tuple[str, Any]]


@dataclass
class JobFile:
    """Requests and problems are by line number."""

    allowed_params: Collection[str]
    requests: dict[int, dict[str, Any]] = field(default_factory=dict)
    problems: dict[int, str] = field(default_factory=dict)
    # Columns such as a remark or a product number, which are kept as metadata.
    notes: list[str] = field(default_factory=list)
    title_lines: int = 0

    def columns(self, headings: Collection[str]) -> list[str]:
        if max(sum(map(bool, headings)), len(self.notes)) > MAX_COLUMNS:
            raise InvalidRequest(f"there are more than {MAX_COLUMNS:,} columns")
        names = [self._spelt_as_allowed(fields.column_name(heading)) for heading in headings]
        for name in filter(None, names):
            if names.count(name) > 1 and name not in fields.REPEATABLE:
                raise InvalidRequest(f"the column {name!r} appears twice")
            if not fields.is_known(name) and name not in self.notes:
                fields.check_is_a_note(name, self.allowed_params)
                self.notes.append(name)
        return [f"metadata.{name}" if name in self.notes else name for name in names]

    def _spelt_as_allowed(self, column: str) -> str:
        matches = (f"param.{name}" for name in self.allowed_params)
        return next((match for match in matches if match.lower() == column), column)


def read_jobs(path: Path, allowed_params: Collection[str] = ()) -> JobFile:
    text = _without_fence(_text(path).replace("\r\n", "\n").replace("\r", "\n"))
    found = JobFile(allowed_params)
    for line, cells in _records(text, path.suffix.lower(), found):
        try:
            if isinstance(cells, str):
                raise InvalidRequest(cells)
            if request := fields.to_request(cells, path.parent):
                found.requests[line] = request
        except InvalidRequest as problem:
            found.problems[line] = str(problem)
        if len(found.requests) + len(found.problems) > MAX_BATCH_JOBS:
            raise InvalidRequest(f"it holds more than {MAX_BATCH_JOBS:,} jobs; split it")
    if not found.requests and not found.problems:
        raise InvalidRequest("it holds no jobs")
    for line, request in islice(reversed(found.requests.items()), 1):
        if len(found.requests) > 1 and _TOTAL.fullmatch(str(request.get("prompt"))):
            found.problems[line] = "it looks like a row of totals, and would be bought; delete it"
    if any("key" in request for request in found.requests.values()):
        keyless = (line for line, request in found.requests.items() if "key" not in request)
        found.problems |= dict.fromkeys(keyless, "it has no key, so a rerun would buy it again")
    return found


def _text(path: Path) -> str:
    if path.suffix.lower() in _WORKBOOKS:
        raise InvalidRequest('it is a workbook; save the sheet as "CSV UTF-8"')
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            data = file.read(MAX_BATCH_BYTES + 1)
        if len(data) > MAX_BATCH_BYTES:
            raise InvalidRequest(f"it is larger than {MAX_BATCH_BYTES // 1_000_000} MB; split it")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InvalidRequest(f"it cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f'line {line} is not UTF-8 text; save it as "CSV UTF-8"') from None


def _without_fence(text: str) -> str:
    """A list that was copied from a chat or a Markdown page may still be in its code block."""
    fenced = _FENCED.fullmatch(text)
    return fenced[1] + fenced[2] if fenced else text


def _lines(text: str) -> Iterator[str]:
    """One at a time, since a list of short lines takes twenty times the memory of their text."""
    for number, line in enumerate(_LINE.finditer(text), 1):
        if line.end() - line.start() > MAX_LINE_LENGTH:
            raise InvalidRequest(f"line {number} is longer than {MAX_LINE_LENGTH:,} characters")
        yield line[0]


def _records(text: str, suffix: str, file: JobFile) -> Iterator[tuple[int, Cells | str]]:
    """Each record's first line, with its cells or with what is wrong with it."""
    is_table = suffix in (".csv", ".tsv")
    first = next((line.strip() for line in _lines(text) if line.strip()), "")
    numbered = enumerate(_lines(text), 1)
    if first.startswith(r"{\rtf"):
        raise InvalidRequest("it is rich text; save it as plain text")
    if suffix in (".jsonl", ".ndjson", ".json") or (not is_table and _STARTS_AS_JSON.match(first)):
        return ((n, _json_cells(line, file)) for n, line in numbered if line.strip())
    if header := find_header(_lines(text), is_table):
        has_title = any(map(str.strip, islice(_lines(text), header.start)))
        file.title_lines = header.start if has_title else 0
        return _table(text, header, file)
    return ((number, [("prompt", line)]) for number, line in numbered)


def _table(text: str, header: Header, file: JobFile) -> Iterator[tuple[int, Cells | str]]:
    start, separator = header
    lines = islice(_lines(text), start, None)
    csv.field_size_limit(MAX_BATCH_BYTES)
    # Strict, or one stray quote would silently join the rows below it into one prompt.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    headings: set[str] = set()
    names: list[str] = []
    while True:
        line = start + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error:
            yield line, 'a quote is out of place; inside a quoted cell, write " as ""'
            continue
        cells = {cell.strip().lower() for cell in row} - {""}
        # The header stands again, perhaps in another order, where two exports were joined.
        if not names or cells == headings:
            headings, names = cells, _checked_header(row, line, file)
        elif any(cell.strip() for i, cell in enumerate(row) if i >= len(names) or not names[i]):
            yield line, f"a cell has no heading; put quotes around a cell that holds {separator!r}"
        elif errors := cells & _FORMULA_ERRORS:
            yield line, f"a cell holds the spreadsheet error {min(errors).upper()}"
        else:
            yield line, list(zip(names, row, strict=False))


def _checked_header(row: list[str], line: int, file: JobFile) -> list[str]:
    try:
        # pandas writes its row numbers first, with no heading.
        return file.columns([row[0].strip() or "metadata.row", *row[1:]])
    except InvalidRequest as problem:
        raise InvalidRequest(f"line {line}: {problem}") from None


def _json_cells(line: str, file: JobFile) -> Cells | str:
    try:
        record = json.loads(line)
        if not isinstance(record, dict):
            return "expected one JSON object on each line"
        cells = list(zip(file.columns(record), record.values(), strict=True))
    except (ValueError, RecursionError) as error:
        return f"expected one JSON object on each line ({getattr(error, 'msg', error)})"
    except InvalidRequest as problem:
        return str(problem)
    return cells if str(dict(cells).get("prompt") or "").strip() else "the prompt is empty"
