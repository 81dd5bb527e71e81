"""The definition of the lookup path, in plain torch."""

import torch

from vllm_ddtree.tree.structs import Lookup


def find_lookup(
    all_token_ids: torch.Tensor, lengths: torch.Tensor, idx_mapping: torch.Tensor, max_len: int
) -> Lookup:
    slots = idx_mapping.long().clamp(min=0)
    text, length = all_token_ids[slots].long(), (lengths[slots] * (idx_mapping >= 0))[:, None]
    ends = torch.arange(text.shape[1], device=text.device)
    alive, run = ends < length - 1, torch.zeros_like(text)
    for back in range(12):
        wanted = text.gather(1, (length - 1 - back).long().clamp(min=0))
        alive = alive & (ends >= back) & (text.roll(back, 1) == wanted)
        run += alive
    end = (run * len(ends) + ends).argmax(1, keepdim=True)
    depth, run = torch.arange(max_len, device=text.device), run.gather(1, end)
    tokens = text.gather(1, end + 1 + depth % (length - 1 - end).clamp(min=1) - (run == 0).long())
    weights = ((run + depth) / (run + depth + 4)).clamp(max=0.9)
    return Lookup(tokens.where(run > 0, -1), weights.where(run > 0, 0))
