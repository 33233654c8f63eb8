"""Finds a table's header and separator, under whatever title stands above it."""

import csv
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import islice
from typing import NamedTuple

from orchestrator.cli import fields
from orchestrator.domain.errors import InvalidRequest

LINES_SEARCHED = 30
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"


class Header(NamedTuple):
    start: int  # Its index among the lines.
    separator: str


def find_header(lines: Iterable[str], is_table: bool) -> Header | None:
    """None for plain text. Raises where the rows would be lost, or bought as prompts."""
    filled = ((index, line) for index, line in enumerate(lines) if line.strip())
    top = dict(islice(filled, LINES_SEARCHED))
    header = _with_prompt_column(top, is_table)
    if header is None or header.separator == _NO_SEPARATOR:
        for index, line in islice(top.items(), 3):
            if _looks_like_headings(line):
                raise InvalidRequest(f"line {index + 1} looks like a header, but has no `prompt`")
    if header:
        _check_title(top, header)
    elif is_table and top:
        raise InvalidRequest(
            f"no header with a `prompt` column is in its first {LINES_SEARCHED} lines; add one"
        )
    return header


def _with_prompt_column(top: dict[int, str], is_table: bool) -> Header | None:
    lone = None
    for place, (index, line) in enumerate(top.items()):
        for separator, names in _splits(line):
            if "prompt" not in names:
                continue
            # In plain text, a prompt may well have the word "prompt" between two commas.
            is_prose = f"{separator} " in line and len({*names} & {*fields.COLUMNS}) == 1
            if len(names) > 1 and (is_table or not is_prose):
                return Header(index, separator)
            # A lone "Prompts" may be the title of a wider table further down.
            if len(names) == 1 and (is_table or place == 0):
                lone = Header(index, separator)
    return lone


def _check_title(top: dict[int, str], header: Header) -> None:
    above = [line for index, line in top.items() if index < header.start]
    width = len(_names(top[header.start], header.separator))
    as_wide = [line for line in above if len(_names(line, header.separator)) >= width]
    # A title is narrower than its table, or is one line above a single column.
    if len(as_wide) > (width == 1):
        raise InvalidRequest(
            f"the lines above the header on line {header.start + 1} look like jobs; "
            "move the header up, or delete them"
        )


def _looks_like_headings(line: str) -> bool:
    return any(
        len(names) > 1
        and f"{separator} " not in line
        and all(re.fullmatch(r"[\w.]{1,30}", name) for name in names)
        and any(get_close_matches(name, fields.COLUMNS, cutoff=0.85) for name in names)
        for separator, names in _splits(line)
    )


def _splits(line: str) -> Iterator[tuple[str, list[str]]]:
    for separator in [s for s in _SEPARATORS if s in line] or [_NO_SEPARATOR]:
        yield separator, _names(line, separator)


def _names(line: str, separator: str) -> list[str]:
    [cells] = csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
    return [fields.column_name(cell) for cell in cells if cell.strip()]
