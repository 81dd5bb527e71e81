"""A tree as one int64 a node, so that it travels wherever vLLM sends draft tokens.

That takes it to earlier pipeline stages and, for grammars, to the scheduler. The token is the
low 32 bits, then come 16 for the parent and the origin above them. A missing node stays -1.
"""

import torch

from vllm_ddtree.tree import DraftTree

_PARENT_SHIFT, _ORIGIN_SHIFT = 32, 48


def pack(tree: DraftTree, idx_mapping: torch.Tensor, out: torch.Tensor) -> None:
    links = torch.add(
        tree.parents[idx_mapping],
        tree.origins[idx_mapping].int(),
        alpha=1 << (_ORIGIN_SHIFT - _PARENT_SHIFT),
    )
    torch.bitwise_or(tree.tokens[idx_mapping], links.long() << _PARENT_SHIFT, out=out)


def unpack(packed: torch.Tensor) -> DraftTree:
    present = packed.clamp(min=0)
    return DraftTree(
        tokens=packed.int().long(),
        parents=(present >> _PARENT_SHIFT).int() & 0xFFFF,
        origins=(present >> _ORIGIN_SHIFT).to(torch.int8),
    )


def unpack_node(packed: int) -> tuple[int, int]:
    """The token and the parent of a node that is present."""
    return packed & 0xFFFFFFFF, (packed >> _PARENT_SHIFT) & 0xFFFF
