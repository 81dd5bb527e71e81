"""One request's hash tables in plain Python, for the reference."""

from typing import NamedTuple

from vllm_ddtree.tree.scorer import layout
from vllm_ddtree.tree.scorer.layout import FIELD, ORDERS, WAYS, WINDOW, Memory, Texts

_WORD = 2**32 - 1


class Recycled(NamedTuple):
    token: int
    level: int  # its probability, in fifteenths
    is_close: bool  # whether the token before the last was the same too
    position: int  # of the root then


def _scramble(token: int, back: int) -> int:
    bits = (token + 1 + back * 0x632BE5AB) * 0x9E3779B1 & _WORD
    return (bits ^ bits >> 15) * 0x85EBCA6B & _WORD


class Tables:
    """Keys share places, so whoever reads a source compares the text before it."""

    def __init__(self, memory: Memory, texts: Texts, slot: int) -> None:
        self.memory, self.texts, self.slot = memory, texts, slot
        self.text: list[int] = texts.tokens[slot, : texts.lengths[slot]].tolist()
        self.root = len(self.text) - 1
        self._index, self._recycled = memory.index[slot], memory.recycled[slot]

    def window(self, position: int) -> list[int]:
        """The tokens before `position`, nearest first."""
        return [self.text[at] if at >= 0 else -1 for at in range(position - WINDOW, position)][::-1]

    def add_source(self, position: int) -> None:
        for order in range(ORDERS):
            lap, rest = divmod(position, layout.SPARSEST if order == ORDERS - 1 else 1)
            if not rest:
                self._index[order, self._places(self.window(position), order)[lap % WAYS]] = (
                    position
                )

    def sources_after(self, window: list[int]) -> list[int]:
        found = (self._index[order, self._places(window, order)] for order in range(ORDERS))
        return [position for positions in found for position in positions.tolist()]

    def _places(self, window: list[int], order: int) -> list[int]:
        key = sum(map(_scramble, window, range(2**order))) & _WORD
        return [((key >> 16) + way) % self._index.shape[1] for way in range(WAYS)]

    def add_recycled(self, before: int, token: int, predicted: int, level: int) -> None:
        key, close = _scramble(token, 0), _scramble(before, 1)
        way = (close + _scramble(predicted, 2) & _WORD) >> 28
        place = ((key >> 19) + way) % layout.RECYCLED_SIZE
        entry = min(self.root, FIELD) << 43 | level << 39 | (key >> 7 & 0xFFF) << 27
        self._recycled[place].clamp_(min=entry | close >> 25 << 20 | predicted)

    def recycled_after(self, before: int, token: int) -> list[Recycled]:
        key, close = _scramble(token, 0), _scramble(before, 1) >> 25
        places = [((key >> 19) + way) % layout.RECYCLED_SIZE for way in range(layout.RECYCLED_WAYS)]
        return [
            Recycled(entry & FIELD, entry >> 39 & 15, entry >> 20 & 127 == close, entry >> 43)
            for entry in self._recycled[places].tolist()
            if entry and entry >> 27 & 0xFFF == key >> 7 & 0xFFF
        ]
