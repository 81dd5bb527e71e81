"""Reads a user's prompt file: text, JSON Lines, JSON or CSV, of plain prompts or chats."""

import codecs
import re
from pathlib import Path

from vllm_ddtree.cli.errors import CommandError
from vllm_ddtree.cli.prompts import formats
from vllm_ddtree.cli.prompts.records import Prompt, Unreadable

_READERS = {
    ".csv": formats.read_table,
    ".tsv": formats.read_table,
    ".json": formats.read_json,
    ".jsonl": formats.read_json,
    ".ndjson": formats.read_json,
}
# UTF-32's mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY = (b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"%PDF", b"\xd0\xcf\x11\xe0", b"ARROW1")
_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')


def read_prompts(path: Path, field: str | None = None) -> list[Prompt]:
    """`field` names the key or column that holds the prompt."""
    try:
        text = _unfenced(_decode(path.read_bytes()))
        guess = formats.read_json if _STARTS_AS_JSON.match(text) else formats.read_lines
        prompts = list(_READERS.get(path.suffix.lower(), guess)(text, field))
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except Unreadable as error:
        place = f"{path}, line {error.line}" if error.line else path
        raise CommandError(f"{place}: {error}") from None
    if not prompts:
        raise CommandError(f"{path} holds no prompts")
    return prompts


def _unfenced(text: str) -> str:
    """Without a Markdown fence round all of it, as in a copy from a chat. No line moves."""
    found = re.fullmatch(r"(\s*)```\w* *(\n.*\n)```\s*", text, re.DOTALL)
    return found[1] + found[2] if found else text


def _decode(data: bytes) -> str:
    if data.startswith(_BINARY):
        raise Unreadable("this is not a text file; save it as text, JSON Lines, JSON or CSV")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # Excel and old Notepad save Windows-1252. A file with any other UTF-8 in it is damaged.
        if encoding != "utf-8" or not data.decode(errors="ignore").isascii():
            line = data[: error.start].decode(encoding, errors="ignore").count("\n") + 1
            raise Unreadable(f"this is not {encoding.upper()}; save it as UTF-8", line) from None
        text = _decode_windows(data)
    # Joined files keep a mark each, and DOS ends a file with Ctrl-Z.
    text = re.sub(r"\r\n?", "\n", text).replace("\ufeff", "").rstrip("\x1a\0")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Unreadable("this holds a NUL character; remove it, or save the file as UTF-8", line)
    return text


def _decode_windows(data: bytes) -> str:
    """Western text has an accent here and there. Runs of them are another script's code page."""
    if other := re.search(rb"[\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}", data):
        line = data.count(b"\n", 0, other.start()) + 1
        raise Unreadable("this is not UTF-8; save the file as UTF-8", line)
    return data.decode("cp1252")
