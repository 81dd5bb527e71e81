"""The mixture in plain Python. It reads the edges on the host, so it is for tests and CPUs."""

from itertools import count
from typing import NamedTuple

import torch

from vllm_ddtree.tree.structs import Edges, Lookup, Mark


class _Entry(NamedTuple):
    token: int
    score: float
    link: int
    mark: int


_END = _Entry(-1, -torch.inf, -1, 0)


def mix_in_lookup(edges: Edges, lookup: Lookup, out: Edges) -> None:
    length = lookup.tokens.shape[1]
    starts = [edges.size + 2 * d + edges.fan_out * min(d, edges.depth) for d in range(length)]
    for req, path in enumerate(lookup.tokens.tolist()):
        entries = list(map(_Entry, *(field[req].tolist() for field in edges.tensors)))
        entries += [_END] * (out.size - edges.size)
        old = edges.root
        for depth, token in enumerate(path):
            siblings, end = _list_at(entries, old)
            if token >= 0:
                same = next((entry for entry in siblings if entry.token == token), end)
                old = same.link
                link = starts[depth + 1] if depth + 1 < length else old
                mark = (0 if same is end else same.mark) | Mark.FROM_CONTEXT.value
                copied = _Entry(token, same.score, link, mark)
                siblings = _mixed(siblings, copied, lookup.weights[req, depth])
            entries[starts[depth] : starts[depth] + len(siblings) + 1] = [*siblings, end]
            if token < 0:
                break
        for field, values in zip(out.tensors, zip(*entries, strict=True), strict=True):
            field[req] = torch.tensor(values)


def _list_at(entries: list[_Entry], start: int) -> tuple[list[_Entry], _Entry]:
    """A list's entries, and its end mark."""
    if start < 0:
        return [], _END
    end = next(index for index in count(start) if entries[index].token < 0)
    return entries[start:end], entries[end]


def _mixed(siblings: list[_Entry], copied: _Entry, weight: torch.Tensor) -> list[_Entry]:
    entries = [copied, *(entry for entry in siblings if entry.token != copied.token)]
    old = torch.tensor([entry.score for entry in entries], dtype=torch.float32)
    scores = old + (1 - weight).log()
    scores[0] = (weight + (1 - weight) * old[0].exp()).log().clamp(max=0)
    entries = [e._replace(score=score) for e, score in zip(entries, scores.tolist(), strict=True)]
    return sorted(entries, key=lambda entry: -entry.score)
