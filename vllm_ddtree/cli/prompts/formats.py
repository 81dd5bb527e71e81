"""Splits each kind of file into records."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from vllm_ddtree.cli.prompts.records import (
    Prompt,
    Unreadable,
    find_field,
    is_message,
    no_field,
    plain_name,
    to_prompt,
)

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"(?:[\s,\x1e]|(?://|#).*)*")
_STRING_OR_SLACK = re.compile(r'("(?:[^"\\\n]|\\.)*")|//.*|/\*(?s:.*?)\*/|,(?=\s*[\]}])')
# Keys under which a JSON file may keep its list of records.
_LISTS = ("prompts", "data", "items", "rows", "records", "examples", "questions", "requests")
_DELIMITERS = ",;\t|"
# A title and notes may stand above a table's header.
_MAX_HEADER_ROW = 10


def read_lines(text: str, field: str | None) -> Iterator[Prompt]:
    if field is not None:
        raise Unreadable("plain text has no fields; drop --field, or name the file .csv or .jsonl")
    return (line.strip() for line in text.split("\n") if line.strip())


def _located(record: Any, field: str | None, line: int) -> Prompt:
    try:
        return to_prompt(record, field)
    except Unreadable as error:
        raise Unreadable(str(error), line) from None


def read_json(text: str, field: str | None) -> Iterator[Prompt]:
    """One value or many, so JSON and JSON Lines may go by each other's name."""
    # Comments and trailing commas become spaces, so that every line keeps its number.
    text = _STRING_OR_SLACK.sub(lambda found: found[1] or re.sub(r".", " ", found[0]), text)
    values = list(_values(text, 0))
    if len(values) == 1:
        values = _records(text, *values[0], field)
    if all(is_message(value) for _, value in values) and field is None:
        chat = [value for _, value in values]
        if any(message.get("role") != "user" for message in chat):
            values = [(values[0][0], chat)]
    line, counted = 1, 0
    for start, value in values:
        line, counted = line + text.count("\n", counted, start), start
        yield _located(value, field, line)


def _values(text: str, start: int, closer: str = "") -> Iterator[tuple[int, Any]]:
    """Each value from `start` to `closer` or the end, with where it begins."""
    while True:
        gap = _BETWEEN_VALUES.match(text, start)
        assert gap is not None
        start = gap.end()
        if text[start : start + 1] == closer:
            return
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _not_json(text, start, error) from None
        yield start, value
        start = end


def _not_json(text: str, start: int, error: json.JSONDecodeError) -> Unreadable:
    first_line = text[start:].partition("\n")[0].strip()
    # A record of JSON Lines that is cut short only fails on a later line.
    is_one_line = first_line[:1] in '{"' and not first_line.endswith(("{", "[", ","))
    line = text.count("\n", 0, start) + 1 if is_one_line else error.lineno
    problem = error.msg.removesuffix(" at").removesuffix(" starting").lower()
    return Unreadable(f"this is not valid JSON ({problem}); mend or remove it", line)


def _records(text: str, start: int, value: Any, field: str | None) -> list[tuple[int, Any]]:
    """The records of a file that is one value: a list, an object around a list, or one record."""
    if isinstance(value, list):
        return list(_values(text, start + 1, "]"))
    if isinstance(value, dict):
        lists = [name for name, item in value.items() if isinstance(item, list)]
        wanted = (*_LISTS, plain_name(field or ""))
        named = [name for name in lists if plain_name(name) in wanted]
        if not named and find_field(value, field) is None:
            named = lists
        if len(named) == 1:
            key = re.compile(re.escape(json.dumps(named[0])) + r"\s*:\s*\[").search(text, start)
            found = list(_values(text, key.end(), "]")) if key else []
            records = value[named[0]]
            is_located = [record for _, record in found] == records
            return found if is_located else [(start, record) for record in records]
    return [(start, value)]


def read_table(text: str, field: str | None) -> Iterator[Prompt]:
    delimiters = _DELIMITERS
    if hint := re.match(r'"?sep=(.)"?.*', text, re.IGNORECASE):  # Excel's
        delimiters, text = hint[1], text[hint.end() :]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header_line, delimiter, header = _find_header(text, delimiters, field)
    for line, cells in _rows(text, delimiter):
        if line <= header_line or list(map(plain_name, cells)) == list(map(plain_name, header)):
            continue
        if len(header) == 1 and len(cells) > 1:
            # With one column a delimiter can only be part of the prompt.
            cells = [text.split("\n", line)[line - 1].strip()]
        elif any(cells[len(header) :]):
            raise Unreadable(
                f"this row has {len(cells)} cells but the header has {len(header)}; put quotes "
                f"round a prompt that holds {delimiter!r}",
                line,
            )
        padded = [*cells, *[""] * len(header)]
        yield _located(dict(zip(header, map(_cell, padded), strict=False)), field, line)


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the line on which it starts."""
    # The last row shows whether a quote was left open, which would swallow it.
    reader = csv.reader(io.StringIO(text + "\n\0"), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for row in reader:
        if row == ["\0"]:
            return
        if row and row[-1].endswith("\0"):
            raise Unreadable("a quote opens here and never closes", line)
        if any(cells := [cell.strip() for cell in row]):
            yield line, cells
        line = reader.line_num + 1


def _find_header(text: str, delimiters: str, field: str | None) -> tuple[int, str, list[str]]:
    """The first row that names the prompt's column, under whichever delimiter shows it."""
    found, first_rows = [], []
    for delimiter in delimiters:
        try:
            for index, (line, cells) in enumerate(_rows(text, delimiter)):
                if index == 0:
                    first_rows.append((line, cells))
                if find_field(cells, field) is not None:
                    found.append((line, delimiter, cells))
                if index == _MAX_HEADER_ROW or find_field(cells, field) is not None:
                    break
        except Unreadable:
            continue
    if found:
        return min(found, key=lambda header: (header[0], -len(header[2])))
    if not first_rows:
        return 0, delimiters[0], []
    line, cells = max(first_rows, key=lambda row: len(row[1]))
    problem = no_field(cells, field, "column")
    raise Unreadable(f"{problem}, or add a header row", line)


def _cell(text: str) -> Any:
    """A cell may hold chat messages as JSON."""
    if re.match(r'\[\s*\{\s*"(role|from|content)"', text):
        try:
            return json.loads(text)
        except ValueError:
            pass
    return text
