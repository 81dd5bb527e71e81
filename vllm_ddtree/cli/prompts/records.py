"""Finds the prompt in one record of a file."""

import json
import re
from collections.abc import Iterable
from typing import Any

Messages = list[dict[str, Any]]
Prompt = str | Messages

# The usual names of a prompt, the most telling first.
FIELDS = (
    "messages",
    "conversations",
    "conversation",
    "prompt",
    "prompts",
    "turns",
    "question",
    "instruction",
    "problem",
    "query",
    "input",
    "text",
    "content",
)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")


class Unreadable(Exception):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


def plain_name(name: str) -> str:
    """A key or a header, without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", name).casefold()


def find_field(names: Iterable[str], field: str | None) -> str | None:
    by_plain_name = {plain_name(name): name for name in names}
    wanted = FIELDS if field is None else (plain_name(field),)
    return next((by_plain_name[name] for name in wanted if name in by_plain_name), None)


def no_field(names: Iterable[str], field: str | None, kind: str) -> str:
    found = ", ".join(repr(name[:30]) for name in names) or "nothing"
    return f"no {kind} is named {field or 'prompt'!r} (found {found}); name one with --field"


def to_prompt(record: Any, field: str | None = None) -> Prompt:
    if isinstance(record, dict):
        return _from_object(record, field)
    if isinstance(record, str) and record.strip():
        return record
    if isinstance(record, list) and record:
        # Of several turns by the user, only the first can be asked without an answer.
        return to_prompt(record[0]) if isinstance(record[0], str) else _to_messages(record)
    if record is None or isinstance(record, str | list):
        raise Unreadable("the prompt is empty; fill it in or remove it")
    raise Unreadable(f"expected text or chat messages, but found {json.dumps(record)}")


def is_message(record: Any) -> bool:
    return isinstance(record, dict) and {"role", "content"} <= set(map(plain_name, record))


def _from_object(record: dict[str, Any], field: str | None) -> Prompt:
    filled = [name for name, value in record.items() if value not in (None, "", [])]
    name = find_field(filled, field) or find_field(record, field)
    if name is None:
        if isinstance(record.get("body"), dict):  # a line of an OpenAI batch
            return _from_object(record["body"], field)
        raise Unreadable(no_field(record, field, "key"))
    if field is None and plain_name(name) == "content" and is_message(record):
        return _to_messages([record])
    prompt = to_prompt(record[name])
    if field is None and isinstance(prompt, str):
        # Instruction sets keep the material to work on, and the system prompt, apart.
        extra = find_field(filled, "input") or find_field(filled, "context")
        if plain_name(name) == "instruction" and extra:
            prompt = f"{prompt}\n\n{record[extra]}"
        if system := find_field(filled, "system") or find_field(filled, "system_prompt"):
            turns = (("system", record[system]), ("user", prompt))
            return _to_messages([{"role": role, "content": text} for role, text in turns])
    return prompt


def _to_messages(turns: list[Any]) -> Messages:
    messages = [_to_message(turn) for turn in turns]
    # A logged chat ends with the answer, which the model is to write again.
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise Unreadable("the chat has no message from the user")
    return messages


def _to_message(turn: Any) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise Unreadable(f"expected a message with a role and content, but found {turn!r:.40}")
    message = {name.strip().lower(): value for name, value in turn.items()}
    typed = message.pop("role", None) or message.pop("from", None)
    role = str(typed).strip().lower()
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise Unreadable(f"a message's role is {typed!r}; use one of {', '.join(_KNOWN_ROLES)}")
    content = message.pop("content", None) or message.pop("value", None)
    if not isinstance(content, str | list) and role != "assistant":
        raise Unreadable(f"a {role} message has no text as its content")
    kept = {name: message[name] for name in ("tool_calls", "tool_call_id") if message.get(name)}
    return {"role": role, "content": content or "", **kept}
