"""A request's tables and the network's shape. `csrc/host/scorer.cpp` repeats these numbers."""

import json
from dataclasses import dataclass, fields
from enum import IntEnum
from pathlib import Path
from typing import Self

import torch

from vllm_ddtree.ops.jit import power_of_two

WINDOW = 16  # tokens that are compared before a source
ORDERS = 4  # the index has a table for the last 1, 2, 4 and 8 tokens
WAYS = 6  # places that each remembers of the same tokens
SPARSEST = 4  # the last table takes every fourth place, so that it reaches far back
MAX_INDEX_SIZE = 2**15
# A prediction is kept under its node's token, and under the parent's for that node's siblings.
RECYCLED_WAYS, SIBLING_WAYS = 16, 8
RECYCLED_SIZE = 8192
NUM_PREDICTIONS = 4  # of the target's best tokens at a node
FAINTEST = 0.01  # probability of a prediction that is kept
LEVELS = 15  # of its square root
FIELD = 2**20 - 1  # the largest position or token in a recycled entry
DRAFTED = 15  # of the drafter's guesses at a node
# With the class of all other tokens.
MOST_CANDIDATES = DRAFTED + 1 + ORDERS * WAYS + RECYCLED_WAYS + SIBLING_WAYS
LEAST = -8.0  # log probability of the drafter's that counts
KEEP = 0.9  # of the drafter's record, each step
NUM_OWN, NUM_SHARED, HIDDEN = 22, 14, 32  # features of a candidate and of its parent; units

WEIGHTS_FILE = Path(__file__).with_name("weights.json")
WEIGHTS_VERSION = 1


class Cursor(IntEnum):
    INDEXED = 0  # the last position in the index
    DISTANCE = 1  # back to the source that was most like the last root
    LAST_ROOT = 2
    LAST_CHOICE = 3  # the drafter's first there


class Trust(IntEnum):
    """Decaying sums over the drafter's first choices after each root."""

    HITS = 0
    EXPECTED = 1
    TRIALS = 2
    LAST_CHANCE = 3


@dataclass(slots=True)
class Texts:
    """What the engine knows of each request slot."""

    tokens: torch.Tensor  # [S, max_model_len] int32; rows may be strided
    lengths: torch.Tensor  # [S] int32, the root included
    prompt_lengths: torch.Tensor  # [S] int32. A slot that is no longer than this gets no tree.
    temperature: torch.Tensor  # [S] float32
    seeds: torch.Tensor  # [S] int64
    use_fp64: bool  # as in `Noise`
    vocab_size: int  # a prompt may mark its media with larger ids


@dataclass(slots=True)
class Memory:
    """What each request has taught the scorer. A place keeps the largest value written to it,
    which is the latest, so the order of writes does not matter and ranks agree.
    """

    index: torch.Tensor  # [S, ORDERS, size] int32, the position after some tokens; 0 if none
    # [S, RECYCLED_SIZE] int64. From the top: the root's position in 20 bits, the probability in 4,
    # hashes of the key in 12 and of the parent's token in 7, and the predicted token in 20.
    recycled: torch.Tensor
    cursors: torch.Tensor  # [S, len(Cursor)] int32
    trust: torch.Tensor  # [S, len(Trust)] float32

    @classmethod
    def empty(cls, num_slots: int, max_length: int, device: torch.device | str) -> Self:
        size = min(power_of_two(4 * max_length, 64), MAX_INDEX_SIZE)
        return cls(
            torch.zeros(num_slots, ORDERS, size, dtype=torch.int32, device=device),
            torch.zeros(num_slots, RECYCLED_SIZE, dtype=torch.int64, device=device),
            torch.zeros(num_slots, len(Cursor), dtype=torch.int32, device=device),
            torch.zeros(num_slots, len(Trust), dtype=torch.float32, device=device),
        )

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(getattr(self, field.name) for field in fields(self))

    def clear(self, slot: int) -> None:
        for table in self.tensors:
            table[slot].zero_()


def load_weights(device: torch.device | str) -> torch.Tensor:
    """[features + 2, HIDDEN]: a row for each feature, then the biases, then the output's."""
    stored = json.loads(WEIGHTS_FILE.read_text())
    assert stored["format_version"] == WEIGHTS_VERSION
    return torch.tensor(stored["weights"], dtype=torch.float32, device=device)
