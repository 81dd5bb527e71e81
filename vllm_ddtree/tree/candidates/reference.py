"""Candidates and their noise, in plain torch."""

import torch

from vllm_ddtree.tree.candidates.ranking import best_of
from vllm_ddtree.tree.structs import Candidates, Noise

_WORD = 2**32 - 1
# The hash seed of the high word of vLLM's 53-bit draw. Every other draw uses 0.
HIGH_WORD_SEED = 0x9E3779B9


def top_candidates(
    logits: torch.Tensor,
    k: int,
    noise: Noise | None,
    token_offset: int,
    token_ids: torch.Tensor | None,
) -> Candidates:
    if token_ids is None:
        token_ids = torch.arange(logits.shape[1], device=logits.device) + token_offset
    scores = logits.float()
    if noise is not None:
        draws = gumbel(noise.seeds[:, None], noise.positions[:, None], token_ids, noise.use_fp64)
        scores = noise.logit_weights[:, None] * scores + noise.noise_weights[:, None] * draws
    scores = scores.nan_to_num(nan=-torch.inf, neginf=-torch.inf)
    return Candidates(*best_of(scores, token_ids.expand_as(scores), k), scores.logsumexp(1))


def gumbel(
    seeds: torch.Tensor, positions: torch.Tensor, tokens: torch.Tensor, use_fp64: bool
) -> torch.Tensor:
    """The float32 noise of vLLM's sampler. The int64 arguments broadcast."""
    words = [seeds, seeds >> 32, positions, tokens]
    bits = _murmur3(words, 0)
    if use_fp64:
        bits = (_murmur3(words, HIGH_WORD_SEED) << 21) | (bits >> 11)
        uniform = ((bits.double() + 0.5) / 2**53).clamp(max=1 - 2**-53)
    else:
        uniform = 1 - (bits.double() + 0.5) / 2**32
    return -(-uniform.log()).log().float()


def _murmur3(words: list[torch.Tensor], seed: int) -> torch.Tensor:
    """MurmurHash3_x86_32 of the low 32 bits of each word. Torch has no uint32 arithmetic."""
    state = torch.full_like(words[0], seed)
    for word in words:
        scrambled = _rotate((word & _WORD) * 0xCC9E2D51, 15) * 0x1B873593
        state = (_rotate(state ^ scrambled, 13) * 5 + 0xE6546B64) & _WORD
    state = state ^ (4 * len(words))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = ((state ^ (state >> shift)) * factor) & _WORD
    return state ^ (state >> 16)


def _rotate(word: torch.Tensor, count: int) -> torch.Tensor:
    word = word & _WORD
    return ((word << count) | (word >> (32 - count))) & _WORD
