"""A user's own logits processor, which reads a request's rows as a chain."""

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class NoRepeats(LogitsProcessor):
    """Bans the token before last."""

    def __init__(self, vllm_config, req_states):
        self.states = req_states
        self.is_on = torch.zeros(req_states.max_num_reqs, dtype=torch.bool)

    def add_request(self, req_idx, sampling_params):
        self.is_on[req_idx] = is_on = bool((sampling_params.extra_args or {}).get("no_repeats"))
        return is_on

    def apply(self, logits, ctx):
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            if self.is_on[slot]:
                committed = self.states.all_token_ids.gpu[slot, self.states.total_len.gpu[slot] - 2]
                banned = ctx.input_ids[row - 1] if ctx.expanded_local_pos[row] else committed
                logits[row, banned] = -torch.inf
        return logits
