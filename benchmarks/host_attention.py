"""The C++ tree attention beside gather + masked SDPA, and as a share of its floor.

    python -m benchmarks.host_attention [--nodes 16] [--dtype bfloat16]

The floor is the longer of two times measured here: reading the KV once, and doing the attention's
multiply-adds at the CPU's peak rate for the dtype.
"""

import argparse
import ctypes
import functools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

from vllm_ddtree.ops import native
from vllm_ddtree.ops.attention import AttentionParams, PagedBatch
from vllm_ddtree.ops.attention.layer import LayerAttention
from vllm_ddtree.ops.loader import build_library, source_dir

BLOCK_SIZE = 16
CONTEXTS = (256, 1024, 4096)
# Query heads, KV heads, head size, value size. MLA's values are the start of its keys.
SHAPES = {"SmolLM2": (9, 3, 64, 64), "Qwen3-8B": (32, 8, 128, 128), "Kimi TP8": (8, 1, 576, 512)}


@functools.cache
def peak() -> ctypes.CDLL:
    source, headers = Path(__file__).with_name("host_peak.cpp"), source_dir() / "host"
    flags = [*native.FLAGS, *native.isa_flags(), f"-I{headers}"]
    command = [os.environ.get("CXX", "c++"), *flags, str(source)]
    library = ctypes.CDLL(str(build_library("peak", command, [source, headers / "simd.h"])))
    library.multiply.restype = ctypes.c_int64
    library.read_all.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    return library


def median_us(runs: list[Callable[[], object]], clock: Callable) -> list[float]:
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(11):
        for run, times in zip(runs, samples, strict=True):
            run()
            start = clock()
            run()
            times.append(1e6 * (clock() - start))
    return [statistics.median(times) for times in samples]


def random_tree(num_nodes: int) -> torch.Tensor:
    """[num_nodes, num_nodes]: whether a node sees another."""
    sees = torch.eye(num_nodes, dtype=torch.bool)
    for node in range(1, num_nodes):
        sees[node] |= sees[torch.randint(node, ())]
    return sees


def contenders(shape: tuple[int, ...], context: int, num_nodes: int, dtype: torch.dtype) -> list:
    """Our kernel, two forms of the peer, and one read of the cache."""
    num_heads, num_kv_heads, head_size, value_size = shape
    length, group = context + num_nodes, num_heads // num_kv_heads
    num_blocks = -(-length // BLOCK_SIZE)
    content = head_size if value_size != head_size else 2 * head_size
    value_start = 0 if value_size != head_size else head_size
    value_slice = slice(value_start, value_start + value_size)
    cache = torch.randn(num_blocks, BLOCK_SIZE, num_kv_heads, content).to(dtype)
    pages = torch.randperm(num_blocks)
    query = torch.randn(num_nodes, num_heads, head_size).to(dtype)
    out = query.new_empty(num_nodes, num_heads, value_size)
    sees = random_tree(num_nodes)
    bits = F.pad(sees, (0, -num_nodes % 32)).view(num_nodes, -1, 32).long() << torch.arange(32)
    starts, lengths = torch.tensor([0, num_nodes]).int(), torch.tensor([length]).int()
    batch = PagedBatch(pages.int()[None], starts, lengths, num_nodes, bits.sum(-1).int())
    params = AttentionParams(head_size**-0.5)
    attend = LayerAttention(cache[..., :head_size], cache[..., value_slice], params, "cpp")
    mask = torch.zeros(num_nodes, length, dtype=dtype)
    mask[:, context:].masked_fill_(~sees, -torch.inf)
    folded_mask = mask.repeat(group, 1)

    def ours() -> torch.Tensor:
        attend(query, out, batch)
        return out

    def sdpa(fold: bool) -> torch.Tensor:
        entries = cache.index_select(0, pages).flatten(0, 1)[None, :length].transpose(1, 2)
        # Torch's fused kernel needs values as wide as the keys.
        k, v = entries[..., :head_size], entries[..., value_start : value_start + head_size]
        q = query.transpose(0, 1)[None]
        if fold:  # a KV head's queries as one long run of rows
            q = q.reshape(1, num_kv_heads, -1, head_size)
        result = F.scaled_dot_product_attention(
            q, k, v, folded_mask if fold else mask, enable_gqa=not fold
        )
        return result.reshape(num_heads, num_nodes, -1).transpose(0, 1)[..., :value_size]

    for fold in (False, True):
        torch.testing.assert_close(ours(), sdpa(fold), atol=2e-2, rtol=2e-2)

    def read() -> None:
        peak().read_all(cache.data_ptr(), cache.nbytes)

    return [ours, lambda: sdpa(False), lambda: sdpa(True), read]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=16, help="query rows, the root included")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype)
    clock = time.process_time if args.cpu_time else time.perf_counter
    torch.manual_seed(0)

    multiply = functools.partial(peak().multiply, dtype == torch.bfloat16)
    macs_per_us = multiply() / median_us([multiply], clock)[0]
    print(f"{args.nodes} nodes, {args.dtype}, {torch.get_num_threads()} threads; times in us")
    print(f"{'shape':<9} {'context':>7} {'ours':>8} {'SDPA':>8} {'speed-up':>8} {'floor':>8} share")
    for name, shape in SHAPES.items():
        for context in CONTEXTS:
            ours, *peers, read = median_us(contenders(shape, context, args.nodes, dtype), clock)
            macs = args.nodes * shape[0] * (context + args.nodes) * (shape[2] + shape[3])
            peer, floor = min(peers), max(read, macs / macs_per_us)
            print(
                f"{name:<9} {context:>7} {ours:>8.0f} {peer:>8.0f} {peer / ours:>8.2f}"
                f" {floor:>8.0f} {floor / ours:>5.0%}"
            )


if __name__ == "__main__":
    main()
