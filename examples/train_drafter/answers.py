"""Stage 1: the target answers the prompts, and each batch is saved as one shard."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from examples.train_drafter.allowance import Allowance
from examples.train_drafter.storage import restore, store
from examples.train_drafter.target import Answer, Target

_TEMPERATURES = (0.0, 0.0, 0.0, 0.7)  # batches take turns
_SOURCE = "source.pt"


def plan_batches(prompt_sets: Sequence[Sequence[list[int]]], size: int) -> list[list[list[int]]]:
    """Batches of like length, to pad little. The sets take turns, so a short run sees them all."""
    ranked: list[tuple[int, list[list[int]]]] = []
    for prompts in prompt_sets:
        ordered = sorted(prompts, key=len)
        batches = [ordered[start : start + size] for start in range(0, len(ordered), size)]
        # Reading a prompt costs as much as writing an answer, so the longest come last.
        cheap = batches[: max(1, len(batches) * 3 // 4)]
        random.Random(0).shuffle(cheap)
        ranked += enumerate(cheap + batches[len(cheap) :])
    return [batch for _, batch in sorted(ranked, key=lambda entry: entry[0])]


def collect_answers(
    target: Target,
    batches: Sequence[Sequence[list[int]]],
    taps: Sequence[int],
    max_new_tokens: int,
    folder: Path,
    seconds: float,
) -> tuple[list[Answer], float]:
    """Answer batches until they or the time run out. Returns the answers and the seconds spent."""
    paths = [folder / f"answers-{number:05}.pt" for number in range(len(batches))]
    shards = [restore(path) for path in paths if path.exists()]
    with Allowance("Answering", seconds, shards[-1]["spent"] if shards else 0.0) as allowance:
        while len(shards) < len(batches) and (allowance.has_time() or not shards):
            number = len(shards)
            answers = target.answer(
                batches[number],
                taps,
                _TEMPERATURES[number % len(_TEMPERATURES)],
                max_new_tokens,
                torch.Generator().manual_seed(number),
                # Without one whole batch there would be nothing to learn from.
                keep_going=lambda: allowance.has_time() or not shards,
            )
            store(paths[number], {"answers": list(map(vars, answers)), "spent": allowance.spent})
            shards.append(restore(paths[number]))
            tokens = sum(len(answer["final"]) for shard in shards for answer in shard["answers"])
            allowance.set_postfix_str(f"{tokens:,} tokens")
    return _unpack(shards), shards[-1]["spent"]


def record_source(folder: Path, target_name: str, taps: Sequence[int]) -> None:
    """Note whose answers `folder` holds, so that another run can borrow them."""
    store(folder / _SOURCE, (target_name, list(taps)))


def borrow_answers(folder: Path, target_name: str, taps: Sequence[int]) -> list[Answer]:
    """The answers in the work folder of another run."""
    paths = sorted(folder.glob("answers-*.pt"))
    if not paths or not (folder / _SOURCE).exists():
        raise ValueError(f"{folder} holds no answers; give the --out of a run with --prompts")
    their_name, their_taps = restore(folder / _SOURCE)
    if (their_name, their_taps) != (target_name, list(taps)):
        raise ValueError(
            f"{folder} holds layers {their_taps} of {their_name}, but this drafter needs "
            f"layers {list(taps)} of {target_name}; give --prompts instead"
        )
    return _unpack([restore(path) for path in paths])


def _unpack(shards: Sequence[dict[str, Any]]) -> list[Answer]:
    answers = [Answer(**answer) for shard in shards for answer in shard["answers"]]
    return [answer for answer in answers if answer.num_roots]
