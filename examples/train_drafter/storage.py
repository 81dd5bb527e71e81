"""Reads prompt files, and keeps the work files that let a run resume."""

import json
from pathlib import Path
from typing import Any

import torch

_VERSION = 1


def read_prompts(path: Path) -> list[str]:
    """One prompt a line: plain text, or in a .jsonl file an object with a "prompt"."""
    prompts = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            prompt = json.loads(line)["prompt"] if path.suffix == ".jsonl" else line
        except (ValueError, KeyError, TypeError):
            prompt = None
        if not isinstance(prompt, str) or not prompt:
            raise ValueError(f'{path}, line {number}: expected {{"prompt": "some text"}}')
        prompts.append(prompt)
    if not prompts:
        raise ValueError(f"{path} holds no prompts; write one on each line")
    return prompts


def store(path: Path, content: Any) -> None:
    """Write whole or not at all, so that an interruption leaves no broken file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    torch.save({"version": _VERSION, "content": content}, partial)
    partial.replace(path)


def restore(path: Path) -> Any:
    """Tensors stay on disk until they are read, so the data can outgrow memory."""
    stored = torch.load(path, map_location="cpu", mmap=True)
    if stored.get("version") != _VERSION:
        raise ValueError(f"{path} is from another version of the recipe; delete {path.parent}")
    return stored["content"]
