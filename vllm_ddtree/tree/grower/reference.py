"""The tree in plain torch: every node offers its best child yet, and the best offer joins."""

import torch
import torch.nn.functional as F

from vllm_ddtree.tree.structs import DraftTree, Edges, Origin


def grow_tree(
    tree: DraftTree,
    edges: Edges,
    idx_mapping: torch.Tensor,
    spine_only: torch.Tensor,
    max_depth: int,
) -> None:
    is_live = idx_mapping >= 0
    reqs, slots = is_live.nonzero().flatten(), idx_mapping[is_live].long()
    is_narrow, each = spine_only[slots], torch.arange(len(reqs), device=reqs.device)
    edge_scores = F.pad(edges.scores, (0, 1), value=-torch.inf)  # what entry -1 scores

    # By request and node. An offer is an entry of the edges.
    offers = slots.new_full((len(reqs), tree.budget + 1), -1)
    offers[:, 0] = 0
    scores = edge_scores.new_zeros(offers.shape)
    depths = torch.zeros_like(offers)
    on_spine = depths == 0
    for node in range(1, tree.budget + 1):
        offered = scores + edge_scores[reqs[:, None], offers]
        score = offered.amax(1)
        parent = depths.masked_fill(offered < score[:, None], tree.budget).argmin(1)
        entry, exists = offers[each, parent], score > -torch.inf
        token, _, link = (field[reqs, entry] for field in edges.tensors)

        scores[:, node], depths[:, node] = score, depths[each, parent] + 1
        on_spine[:, node] = on_spine[each, parent]
        on_spine[each, parent] = False  # for its later children
        offers[each, parent] = torch.where(exists & ~is_narrow, entry + 1, -1)
        offers[:, node] = torch.where(exists & (depths[:, node] < max_depth), link, -1)

        origin = torch.where(on_spine[:, node], Origin.SPINE, Origin.SIDE)
        tree.tokens[slots, node - 1] = token.where(exists, -1).long()
        tree.parents[slots, node - 1] = parent.where(exists, 0).int()
        tree.origins[slots, node - 1] = origin.where(exists, 0).to(torch.int8)
    assert tree.scores is not None
    tree.scores[slots] = scores[:, 1:]
