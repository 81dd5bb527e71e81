import torch

from vllm_ddtree.tree import Candidates
from vllm_ddtree.tree.lookup import find_lookup


def launch_lookup():
    for num_reqs, width, max_len in ((2, 2**18, 15), (1, 100, 1), (16, 1024, 32)):
        text, lengths = torch.zeros(16, width, dtype=torch.int32), torch.zeros(16).int()
        slots = torch.zeros(num_reqs, dtype=torch.int32)
        scores = torch.zeros(num_reqs * 7, max_len)
        candidates = Candidates(scores, scores.long(), torch.zeros(len(scores)))
        find_lookup(
            text, lengths, slots, torch.zeros(16), candidates, max_len=max_len, backend="triton"
        )
        yield
