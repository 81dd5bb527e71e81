"""The lookup path on the host, by `csrc/host/lookup.cpp`."""

import ctypes
from collections.abc import Callable
from functools import cache

import torch

from vllm_ddtree.ops import native
from vllm_ddtree.tree.lookup.constants import COEFFICIENTS
from vllm_ddtree.tree.structs import Candidates, Lookup

_COEFFICIENTS = (ctypes.c_float * len(COEFFICIENTS))(*COEFFICIENTS)


@cache
def _kernel() -> Callable[..., None]:
    kernel = native.load("lookup").find_lookup
    p, n = ctypes.c_void_p, ctypes.c_int64
    kernel.argtypes, kernel.restype = [p, n, p, p, n, p, p, p, p, n, n, n, p, n, p, p], None
    return kernel


def find_lookup(
    all_token_ids: torch.Tensor,
    lengths: torch.Tensor,
    idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    candidates: Candidates,
    out: Lookup,
) -> None:
    (num_reqs, max_len), (num_rows, k) = out.tokens.shape, candidates.scores.shape
    _kernel()(
        all_token_ids.data_ptr(),
        all_token_ids.stride(0),
        lengths.data_ptr(),
        idx_mapping.data_ptr(),
        idx_mapping.element_size(),
        temperature.data_ptr(),
        candidates.scores.data_ptr(),
        candidates.tokens.data_ptr(),
        candidates.log_total.data_ptr(),
        num_reqs,
        num_rows // num_reqs,
        k,
        _COEFFICIENTS,
        max_len,
        out.tokens.data_ptr(),
        out.weights.data_ptr(),
    )
