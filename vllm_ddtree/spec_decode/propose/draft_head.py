"""From the drafter's hidden states, or its logits, to each row's best tokens."""

import torch
from torch import nn
from vllm.config import ModelConfig
from vllm.distributed import tensor_model_parallel_all_gather

from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.spec_decode.observe import timing
from vllm_ddtree.tree import Candidates, Noise, merge_candidates, top_candidates


class Ranker:
    """Ranks the logits of some columns of the drafter's vocabulary, as tokens of the target's."""

    def __init__(
        self, drafter: nn.Module, columns: range, target: ModelConfig, backend: Backend
    ) -> None:
        self._backend = backend
        device = next(drafter.parameters()).device
        # Columns past the target's vocabulary are padding, which must never be drafted.
        end = min(columns.stop, target.get_vocab_size())
        self._start = min(columns.start, end)
        self._num_columns = end - self._start
        tokens = torch.arange(end, device=device)
        self._token_ids: torch.Tensor | None = None
        if (offsets := getattr(drafter, "draft_id_to_target_id", None)) is not None:
            tokens += offsets[:end]
            self._token_ids = tokens[self._start :]
        masked = _unusable(tokens, target)[self._start :].nonzero().flatten()
        self._masked_columns = masked if len(masked) else None

    @timing.part("rank")
    def __call__(self, logits: torch.Tensor, k: int, noise: Noise) -> Candidates:
        """May overwrite `logits`."""
        logits = logits[:, : self._num_columns]
        if self._masked_columns is not None:
            logits.index_fill_(1, self._masked_columns, -torch.inf)
        return top_candidates(
            logits,
            k,
            noise,
            token_offset=self._start,
            token_ids=self._token_ids,
            backend=self._backend,
        )


def _unusable(tokens: torch.Tensor, target: ModelConfig) -> torch.Tensor:
    """Those that the target never emits, and repeats: siblings must differ."""
    ordered, order = tokens.sort(stable=True)
    is_unusable = tokens >= target.get_vocab_size()
    is_unusable[order[1:]] |= ordered[1:] == ordered[:-1]
    if target.masked_token_ids:
        is_unusable |= torch.isin(tokens, tokens.new_tensor(target.masked_token_ids))
    return is_unusable


class DraftHead:
    """Ranks this rank's shard of the vocabulary, so that ranks trade candidates, not logits."""

    def __init__(self, drafter: nn.Module, target: ModelConfig, backend: Backend) -> None:
        self._drafter = drafter
        shard = drafter.lm_head.shard_indices
        end = min(shard.org_vocab_end_index, drafter.logits_processor.org_vocab_size)
        self._rank = Ranker(drafter, range(shard.org_vocab_start_index, end), target, backend)

    def __call__(self, hidden_states: torch.Tensor, k: int, noise: Noise) -> Candidates:
        head = self._drafter.lm_head
        logits = self._drafter.logits_processor(head, hidden_states, skip_gather=True)
        local = self._rank(logits, k, noise)
        return _merge_across_ranks(local) if head.tp_size > 1 else local


def _merge_across_ranks(local: Candidates) -> Candidates:
    k = local.scores.shape[1]
    # One message: float32 holds any token id below 2**24 exactly.
    message = torch.cat([local.scores, local.tokens.float(), local.log_total[:, None]], dim=1)
    parts = tensor_model_parallel_all_gather(message[None], dim=0)
    return merge_candidates(Candidates(parts[..., :k], parts[..., k:-1].long(), parts[..., -1]))
