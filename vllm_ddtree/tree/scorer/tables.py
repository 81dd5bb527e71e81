"""One request's hash tables in plain Python, for the reference."""

from typing import NamedTuple

from vllm_ddtree.tree.scorer import layout
from vllm_ddtree.tree.scorer.layout import FIELD, ORDERS, WAYS, WINDOW, Memory, Texts

_WORD = 2**32 - 1


class Recycled(NamedTuple):
    token: int
    level: int  # the square root of its probability, in fifteenths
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
        close, own = _scramble(before, 1), _scramble(predicted, 2)
        entry = min(self.root, FIELD) << 43 | level << 39 | close >> 25 << 20 | predicted
        for key, way in ((_scramble(token, 0), (close + own & _WORD) >> 28), (close, own >> 29)):
            place = ((key >> 19) + way) % layout.RECYCLED_SIZE
            self._recycled[place].clamp_(min=entry | (key >> 7 & 0xFFF) << 27)

    def recycled_after(self, before: int, token: int) -> tuple[list[Recycled], list[Recycled]]:
        """What was predicted after `token`, and after any other child of `before`."""
        close = _scramble(before, 1)

        def under(key: int, num_ways: int) -> list[Recycled]:
            places = [((key >> 19) + way) % layout.RECYCLED_SIZE for way in range(num_ways)]
            return [
                Recycled(held & FIELD, held >> 39 & 15, held >> 20 & 127 == close >> 25, held >> 43)
                for held in self._recycled[places].tolist()
                if held and held >> 27 & 0xFFF == key >> 7 & 0xFFF
            ]

        return under(_scramble(token, 0), layout.RECYCLED_WAYS), under(close, layout.SIBLING_WAYS)
