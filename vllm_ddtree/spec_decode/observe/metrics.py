"""Tree metrics: counted in the scheduler, exported beside vLLM's own in the front end.

vLLM's statistics have no field for plugins, and merely installing a logger plugin would turn
statistics on for every user. So our counts travel behind the entries of a list that vLLM sends
with its speculative statistics and never reads.
"""

from typing import Any

from vllm.logger import init_logger
from vllm.v1.spec_decode.metrics import SpecDecodingProm, SpecDecodingStats

from vllm_ddtree.config import METHOD

logger = init_logger(f"vllm.{__name__}")

ORIGINS = ("spine", "side", "lookup")
FALLBACKS = ("uncaptured_batch", "uneven_trees", "custom_processor", "chain_target")
_LABELS = (*ORIGINS, *FALLBACKS)
# One warning if this many trees in a row give fewer tokens each than this.
_WINDOW_TREES, _POOR_ACCEPTANCE = 100, 1.1


class TreeCounts:
    """What has happened since the last statistics were sent."""

    def __init__(self, has_drafter: bool = True) -> None:
        self._has_drafter = has_drafter
        self._counts = dict.fromkeys(_LABELS, 0)
        self._trees = self._drafted_nodes = 0

    def add(self, trees: list[list[int]], fallbacks: list[str]) -> None:
        """`trees` holds each tree's accepted nodes by origin."""
        for spine, side, lookup in trees:
            self._counts["spine"] += spine
            self._counts["side"] += side
            self._counts["lookup"] += lookup
            if self._has_drafter:  # lookup accepts repeated text even when it is useless
                self._watch_drafter(spine + side)
        for reason in fallbacks:
            self._counts[reason] += 1

    def send_with(self, stats: SpecDecodingStats) -> None:
        stats.num_draft_tokens_per_pos.extend(self._counts.values())
        self._counts = dict.fromkeys(_LABELS, 0)

    def _watch_drafter(self, num_nodes: int) -> None:
        self._trees += 1
        self._drafted_nodes += num_nodes
        if self._trees >= _WINDOW_TREES:
            if 1 + self._drafted_nodes / self._trees < _POOR_ACCEPTANCE:
                logger.warning_once(
                    "ddtree's drafts are almost never accepted, so there is no speed-up. Likely "
                    "causes: a drafter trained for another model or fine-tune, a wrong "
                    "target_layer_ids or mask_token_id, a very high temperature, or prompts far "
                    "from the drafter's training data. `vllm-ddtree check` tests the pair."
                )
            self._trees = self._drafted_nodes = 0


class TreeProm(SpecDecodingProm):
    def __init__(
        self,
        speculative_config: Any,
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(speculative_config, labelnames, per_engine_labelvalues, *args, **kwargs)
        self._tree_counters: dict[int, list[Any]] = {}
        if speculative_config is None or speculative_config.custom_method != METHOD:
            return
        accepted = self._counter_cls(
            name="vllm:ddtree_accepted_nodes",
            documentation="Accepted nodes. Those off the spine are the gain over a chain.",
            labelnames=[*labelnames, "origin"],
        )
        fallbacks = self._counter_cls(
            name="vllm:ddtree_fallbacks",
            documentation="Steps that lost their CUDA graph, and requests that got a chain.",
            labelnames=[*labelnames, "reason"],
        )
        for engine, values in per_engine_labelvalues.items():
            self._tree_counters[engine] = [
                (accepted if label in ORIGINS else fallbacks).labels(*values, label)
                for label in _LABELS
            ]

    def observe(self, spec_decoding_stats: SpecDecodingStats, engine_idx: int = 0) -> None:
        super().observe(spec_decoding_stats, engine_idx)
        counts = spec_decoding_stats.num_draft_tokens_per_pos[spec_decoding_stats.num_spec_tokens :]
        for counter, count in zip(self._tree_counters.get(engine_idx, ()), counts, strict=False):
            counter.inc(count)
