"""Candidates on a CPU, by csrc/host/tree_candidates.cpp."""

import torch

from vllm_ddtree.tree.native import address, bind
from vllm_ddtree.tree.structs import Candidates, Noise

_top_candidates = bind("tree_candidates", "top_candidates", 17)


def top_candidates(
    logits: torch.Tensor,
    k: int,
    noise: Noise | None,
    token_offset: int,
    token_ids: torch.Tensor | None,
) -> Candidates:
    if not logits.is_cpu:
        raise ValueError(f"logits is on {logits.device}, but the cpp back end needs a CPU")
    is_bfloat16 = logits.dtype is torch.bfloat16
    if not is_bfloat16:
        logits = logits.float()
    noise_arguments = (0, 0, 0, 0, 0)
    if noise is not None:
        noise_arguments = (
            address(noise.seeds, torch.int64),
            address(noise.positions, torch.int64),
            address(noise.logit_weights, torch.float32),
            address(noise.noise_weights, torch.float32),
            noise.use_fp64,
        )
    num_rows, vocab_size = logits.shape
    out = Candidates.empty(num_rows, k, logits.device)
    _top_candidates(
        logits.data_ptr(),
        is_bfloat16,
        logits.stride(0),
        num_rows,
        vocab_size,
        k,
        token_offset,
        0 if token_ids is None else address(token_ids, torch.int64),
        vocab_size if token_ids is not None and token_ids.ndim == 2 else 0,
        *noise_arguments,
        out.scores.data_ptr(),
        out.tokens.data_ptr(),
        out.log_total.data_ptr(),
    )
    return out
