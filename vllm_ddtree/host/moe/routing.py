"""Top-k routers, with the signatures of vLLM's CUDA ops. Its grouped router is torch already."""

import torch
from vllm import _custom_ops


def topk_softmax(
    topk_weights: torch.Tensor,  # out: [num_tokens, k] float32
    topk_ids: torch.Tensor,  # out: [num_tokens, k]; -1 in a padding row
    token_expert_indices: torch.Tensor,  # scratch, which nothing reads
    gating_output: torch.Tensor,  # [num_tokens, num_experts]
    renormalize: bool = False,
    e_score_correction_bias: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
) -> None:
    scores = gating_output.softmax(1, dtype=torch.float32)
    _choose(topk_weights, topk_ids, scores, renormalize, e_score_correction_bias, is_padding)


def topk_sigmoid(
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    e_score_correction_bias: torch.Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: torch.Tensor | None = None,
) -> None:
    scores = gating_output.float().sigmoid()
    _choose(topk_weights, topk_ids, scores, renormalize, e_score_correction_bias, is_padding)
    topk_weights.mul_(routed_scaling_factor)


def _choose(
    weights: torch.Tensor,
    ids: torch.Tensor,
    scores: torch.Tensor,
    renormalize: bool,
    bias: torch.Tensor | None,  # moves the choice, and not the weights
    is_padding: torch.Tensor | None,
) -> None:
    best = (scores if bias is None else scores + bias).topk(ids.shape[1]).indices
    ids.copy_(best)
    weights.copy_(scores.gather(1, best))
    if renormalize:
        weights.div_(weights.sum(1, keepdim=True).clamp_(min=torch.finfo(weights.dtype).tiny))
    if is_padding is not None:
        ids.masked_fill_(is_padding[:, None], -1)
        weights.masked_fill_(is_padding[:, None], 0)


def register() -> None:
    _custom_ops.topk_softmax = topk_softmax
    _custom_ops.topk_sigmoid = topk_sigmoid
