"""Replays recordings through the scorer's tables, and gives the features along each answer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from vllm_ddtree.tree import Candidates, DraftTree, Edges
from vllm_ddtree.tree.scorer import Memory, Texts, cpp, recycle

Drafter = Callable[[Edges], Edges | None]

_ANY_VOCABULARY = 2**20
_BEYOND = 2  # depths past the last one that the recorded tree reached


@dataclass
class Examples:
    features: torch.Tensor  # [candidates, features], node by node
    sizes: torch.Tensor  # [nodes]
    picks: torch.Tensor  # [nodes], the true token's place among the node's candidates

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def as_recorded(edges: Edges) -> Edges:
    return edges


def absent(edges: Edges) -> None:
    return None


def wrong(edges: Edges) -> Edges:
    """As sure as the real one, of other tokens."""
    return replace(edges, tokens=edges.tokens.where(edges.tokens < 0, edges.tokens ^ 0x1555))


def roots(
    request: dict[str, Any], drafter: Drafter
) -> Iterator[tuple[Edges | None, Memory, Texts, int]]:
    """At each root, the scorer's inputs and the tokens that the recorded step emitted."""
    text, events = torch.tensor([request["text"]], dtype=torch.int32), request["events"]
    lengths = torch.zeros(1, dtype=torch.int32)
    sampling = torch.tensor([request["temperature"]]), torch.tensor([request["seed"]])
    texts = Texts(
        text, lengths, lengths + request["prompt_length"], *sampling, False, _ANY_VOCABULARY
    )
    memory, slots = Memory.empty(1, 2048, "cpu"), torch.zeros(1, dtype=torch.int32)
    starts = sorted({event["length"] for event in events} | {text.shape[1]})
    for event in events:
        if not request["prompt_length"] < (length := event["length"]) < text.shape[1]:
            continue
        lengths.fill_(length)
        if "tree" in event:
            tokens, parents = (field[None] for field in event["tree"])
            tree = DraftTree(tokens, parents, torch.zeros_like(tokens, dtype=torch.int8))
            found = Candidates(*event["predictions"])
            rows = torch.tensor([0, len(found.tokens)], dtype=torch.int32)
            recycle(tree, found, memory, texts, slots, rows, backend="cpp")
        else:
            edges = event["edges"] and drafter(Edges(*event["edges"]))
            yield edges, memory, texts, starts[starts.index(length) + 1] - length


def examples_of(request: dict[str, Any], drafter: Drafter) -> list[Examples]:
    found = []
    for edges, memory, texts, num_emitted in roots(request, drafter):
        path = texts.tokens[0, texts.lengths[0] :][: num_emitted + _BEYOND]
        features, sizes, picks = cpp.describe(edges, memory, texts, path)
        found.append(Examples(features.half(), sizes.long(), picks.long()))
    return found
