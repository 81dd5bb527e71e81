"""The tree in plain torch: keep the B best paths of each depth, then the B best of them all."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from vllm_ddtree.tree.structs import Candidates, DraftTree, Lookup, Origin


class _Paths(NamedTuple):
    """Each field is [R, number of paths]."""

    scores: torch.Tensor
    tokens: torch.Tensor
    parents: torch.Tensor  # indices into all the levels, laid end to end
    on_spine: torch.Tensor
    on_lookup: torch.Tensor

    def best(self, count: int) -> tuple["_Paths", torch.Tensor]:
        # Paths are listed by depth, parent and sibling, so a stable sort settles the ties.
        order = self.scores.argsort(dim=1, descending=True, stable=True)[:, :count]
        return _Paths(*(field.gather(1, order) for field in self)), order


def build_tree(
    tree: DraftTree,
    candidates: Candidates,
    idx_mapping: torch.Tensor,
    spine_only: torch.Tensor,
    lookup: Lookup | None,
    max_depth: int,
) -> None:
    num_reqs, k = idx_mapping.shape[0], candidates.tokens.shape[1]
    tokens = candidates.tokens.view(num_reqs, -1, k)
    edges = (candidates.scores - candidates.log_total[:, None]).clamp(max=0).view_as(tokens)
    edges = edges.masked_fill((tokens < 0) | edges.isnan(), -torch.inf)
    narrow = spine_only[idx_mapping][:, None]
    edges[:, :, 1:].masked_fill_(narrow[:, None], -torch.inf)

    if lookup is None:
        lookup = Lookup(tokens[:, :0, 0], edges[:, :0, 0])
    depth = min(max_depth, max(tokens.shape[1], lookup.tokens.shape[1]))
    tokens = F.pad(tokens, (0, 0, 0, depth), value=-1)
    edges = F.pad(edges, (0, 0, 0, depth), value=-torch.inf)
    copied = F.pad(lookup.tokens, (0, depth), value=-1).masked_fill(narrow, -1)
    weights = F.pad(lookup.weights, (0, depth))

    zero = torch.zeros_like(narrow, dtype=torch.int64)
    levels = [_Paths(zero.float(), zero, zero, zero == 0, zero == 0)]
    first = 0
    for d in range(depth):
        children = _extend(
            levels[-1], first, tokens[:, d], edges[:, d], copied[:, d], weights[:, d]
        )
        first += levels[-1].scores.shape[1]
        levels.append(children.best(tree.budget)[0])
    _store(tree, idx_mapping, _Paths(*(torch.cat(f, 1) for f in zip(*levels, strict=True))))


def _extend(
    level: _Paths,
    first: int,  # the index of the level's first path
    tokens: torch.Tensor,  # [R, k]
    edges: torch.Tensor,  # [R, k]
    copied: torch.Tensor,  # [R], the lookup's token
    weight: torch.Tensor,  # [R]
) -> _Paths:
    """Every child of every path: the lookup's token, and then the candidates."""
    copied, weight = copied[:, None], weight[:, None]
    is_copied = tokens == copied
    q = edges.masked_fill(~is_copied, -torch.inf).amax(1, keepdim=True).exp()
    copied_edge = (weight + (1 - weight) * q).log().clamp(max=0)
    other_edges = (edges + (1 - weight).log()).masked_fill(is_copied, -torch.inf)
    mixed = torch.cat([copied_edge, other_edges], 1)[:, None]
    plain = F.pad(edges, (1, 0), value=-torch.inf)[:, None]

    follows = (level.on_lookup & (copied >= 0))[:, :, None]
    scores = level.scores[:, :, None] + torch.where(follows, mixed, plain)
    child_tokens = torch.cat([copied, tokens], 1)[:, None]
    fields = torch.broadcast_tensors(
        scores.nan_to_num(nan=-torch.inf, neginf=-torch.inf),
        child_tokens,
        first + torch.arange(scores.shape[1], device=scores.device)[:, None],
        level.on_spine[:, :, None] & (child_tokens == tokens[:, None, :1]),
        follows & (child_tokens == copied[:, None]),
    )
    return _Paths(*(field.flatten(1) for field in fields))


def _store(tree: DraftTree, idx_mapping: torch.Tensor, paths: _Paths) -> None:
    nodes, order = paths.best(tree.budget + 1)  # the root comes first
    numbers = torch.arange(order.shape[1], device=order.device).expand_as(order)
    parents = torch.zeros_like(paths.parents).scatter(1, order, numbers).gather(1, nodes.parents)
    origins = torch.where(nodes.on_lookup, Origin.LOOKUP, Origin.SIDE)
    origins = origins.masked_fill(nodes.on_spine, Origin.SPINE)

    slots = torch.arange(tree.tokens.shape[0], device=order.device)
    is_live, request = (slots[:, None] == idx_mapping).max(1)
    for out, values, blank in (
        (tree.tokens, nodes.tokens, -1),
        (tree.parents, parents, 0),
        (tree.origins, origins, 0),
    ):
        values = values.masked_fill(nodes.scores == -torch.inf, blank)[:, 1:]
        values = F.pad(values, (0, tree.budget - values.shape[1]), value=blank)
        out.copy_(torch.where(is_live[:, None], values[request], out))
