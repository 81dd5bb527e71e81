"""Kernels address more than 2^31 elements, and touch nothing that is not theirs.

Tensors are spread over a sparse mapping whose other pages are unreadable. A stray access ends the
process, so each scenario runs in one of its own.
"""

import ctypes
import itertools
import mmap
import resource
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from vllm_ddtree._harness.attention_cases import MLA, PADDED_ROWS, make_case
from vllm_ddtree.ops.attention import paged_attention
from vllm_ddtree.ops.compaction import CacheTable, compact_kv

# In elements. Each fits in 32 bits, so only its product with an index overflows.
ROW_STRIDE, HEAD_STRIDE = 2**30, 2**30 + 2**20
UNREADABLE = 0


def protect(tensor, access):
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    size = tensor.data_ptr() + tensor.nbytes - start
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), access) == 0


def sparse(shape, dtype, outer_strides):
    """Dense pieces, one for each outer index, that each end where an unreadable page starts."""
    outer, piece = shape[: len(outer_strides)], torch.empty(shape[len(outer_strides) :])
    offset = -piece.numel() % mmap.PAGESIZE
    span = sum(size * stride for size, stride in zip(outer, outer_strides, strict=True))
    memory = mmap.mmap(-1, span * dtype.itemsize, mmap.MAP_PRIVATE, UNREADABLE)
    with warnings.catch_warnings(action="ignore"):  # that the buffer is not writable
        flat = torch.frombuffer(memory, dtype=dtype)
    tensor = flat.as_strided(shape, (*outer_strides, *piece.stride()), offset)
    for index in itertools.product(*map(range, outer)):
        protect(tensor[index], mmap.PROT_READ | mmap.PROT_WRITE)
    return tensor


def spread(tensor):
    return sparse(tensor.shape, tensor.dtype, [ROW_STRIDE]).copy_(tensor)


def sparse_cache(shape, dtype):
    num_blocks, block_size, num_heads, content = shape
    by_head = num_blocks, num_heads, block_size, content
    return sparse(by_head, dtype, [ROW_STRIDE, HEAD_STRIDE]).transpose(1, 2)


def hide_blocks(cache, blocks):
    for block, head in itertools.product(blocks, range(cache.shape[2])):
        protect(cache[block, :, head], UNREADABLE)


def attention(backend):
    """Returns a call that strays on purpose."""
    requests = [(300, 5), PADDED_ROWS, (29, 3)]
    for layer in (
        {"num_heads": 3, "num_kv_heads": 3, "sliding_window": 280},
        {**MLA, "cache_dtype": torch.float8_e4m3fn},
    ):
        case = make_case(requests, block_size=32, allocate=sparse_cache, **layer)
        batch, out, lse = case.batch, *map(spread, case.outputs())
        unused = set(range(len(case.key_cache))) - set(case.used_pages)
        whole = case.key_cache.as_strided(
            (*case.key_cache.shape[:3], case.key_cache.stride(1)), case.key_cache.stride()
        )
        hide_blocks(whole, unused)
        case.query = spread(case.query)
        batch.block_table, batch.ancestors = spread(batch.block_table), spread(batch.ancestors)
        inputs = case.query, case.key_cache, case.value_cache, out, batch, case.params
        paged_attention(*inputs, backend=backend, lse=lse)
        case.assert_matches(out, lse)
    batch.seq_lens[2] += 1
    return lambda: paged_attention(*inputs, backend=backend)


def compaction(backend):
    # Words are 8 bytes, so the offsets must pass 2^31 of those.
    cache = sparse_cache((8, 2, 3, 4), torch.int64)
    before = torch.arange(cache.numel()).view(cache.shape)
    cache.copy_(before)
    hide_blocks(cache, [0, 1, 2, 4, 6])
    slots = torch.tensor([[6, 7, 14, 15, 10, 11]])
    rest = [torch.tensor(x, dtype=torch.int32) for x in ([0, 6], [0, 2, 5, 3, 4, 5], [3])]
    table = CacheTable([cache], [0])
    compact_kv(table, slots, *rest, backend=backend)
    want = before.flatten(0, 1)[[6, 14, 11, 15, 10, 11]]
    assert torch.equal(cache[slots[0] // 2, slots[0] % 2], want)
    return lambda: compact_kv(table, slots + 1, *rest, backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["triton", "cpp"])
@pytest.mark.parametrize("scenario", ["attention", "compaction"])
def test_large_offsets_and_unreadable_pages(scenario, backend, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    command = [sys.executable, "-m", "tests.ops.test_guarded_memory", scenario, backend]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "matched" in result.stdout, f"exit status {result.returncode}: {result.stderr}"
    assert result.returncode == -signal.SIGSEGV, "the guard let a stray access through"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    stray = globals()[sys.argv[1]](sys.argv[2])
    print("matched", flush=True)
    stray()
