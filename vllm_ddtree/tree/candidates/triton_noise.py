"""The noise of vLLM's sampler, in Triton: MurmurHash3_x86_32 of (seed, position, token)."""

import triton
import triton.language as tl

from vllm_ddtree.tree.candidates.reference import HIGH_WORD_SEED

_HIGH_WORD_SEED = tl.constexpr(HIGH_WORD_SEED)


@triton.jit
def gumbel(
    seed: tl.tensor, position: tl.tensor, tokens: tl.tensor, USE_FP64: tl.constexpr
) -> tl.tensor:
    state = tl.full([1], _HIGH_WORD_SEED if USE_FP64 else 0, tl.uint32)
    state = _absorb(_absorb(_absorb(state, seed), seed >> 32), position)
    bits = _absorb(state, tokens) ^ 16
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    bits ^= bits >> 16
    # The draw is -log(-log(1 - u)), or -log(-log(u)) in fp64, where a float shows only the high
    # word. The largest draws come from a tiny u, which 1 - u would round away.
    if USE_FP64:
        bits ^= 0xFFFFFFFF
    u = _uniform(bits)
    s = u / (2 - u)
    series = s * (2 + s * s * (2 / 3 + s * s * (2 / 5 + s * s * (2 / 7))))  # 2 atanh(s)
    return -tl.log(tl.where(u < 0.25, series, -tl.log(_uniform(bits ^ 0xFFFFFFFF))))


@triton.jit
def _absorb(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    word = word.to(tl.uint32) * 0xCC9E2D51
    state ^= ((word << 15) | (word >> 17)) * 0x1B873593
    return ((state << 13) | (state >> 19)) * 5 + 0xE6546B64


@triton.jit
def _uniform(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.float32) + 0.5) * 2.0**-32
