"""KV compaction as its definition. Reads counts on the host, so it is for tests and CPUs."""

import torch

from vllm_ddtree.ops.compaction.table import CacheTable


def compact_kv(
    table: CacheTable,
    slot_mappings: torch.Tensor,
    query_start_loc: torch.Tensor,
    source_rows: torch.Tensor,
    num_sampled: torch.Tensor,
) -> None:
    starts, sources = query_start_loc.tolist(), source_rows.tolist()
    moves = [
        (sources[row], row)
        for req, count in enumerate(num_sampled.tolist())
        for row in range(starts[req] + 1, min(starts[req] + count, starts[req + 1]))
        if sources[row] != row
    ]
    if not moves:
        return
    by_group = [
        slots[(slots >= 0).all(1)].unbind(1)
        for slots in slot_mappings[:, torch.tensor(moves, device=table.device)]
    ]
    for cache, group in table.layers:
        source, target = by_group[group]
        size = cache.shape[1]
        cache[target // size, target % size] = cache[source // size, source % size]
