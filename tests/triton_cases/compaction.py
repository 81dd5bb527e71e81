import torch

from vllm_ddtree.ops.compaction import CacheTable, compact_kv


def launch_compaction():
    table = CacheTable([torch.zeros(4, 16, 1, 576, dtype=torch.bfloat16)], [0])
    for num_reqs, num_tokens in ((2, 32), (1, 1), (16, 17)):
        # Only the first call has aligned pointers.
        rows = torch.zeros(64, dtype=torch.int32)[num_tokens % 2 :]
        slots = torch.zeros(1, num_tokens, dtype=torch.int64)
        compact_kv(table, slots, rows, rows, rows[:num_reqs], backend="triton")
        yield
