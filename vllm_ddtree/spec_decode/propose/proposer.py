"""What all proposers share: each slot's tree, and the two ways of growing it."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.states import RequestState

from vllm_ddtree.spec_decode.observe import timing
from vllm_ddtree.spec_decode.packing import pack
from vllm_ddtree.spec_decode.startup.support import step_backend
from vllm_ddtree.spec_decode.step import TreeStep
from vllm_ddtree.tree import DraftTree, Edges, grow_tree, scorer


class TreeProposer:
    """Mixed in ahead of one of vLLM's speculators, since its runner checks for their class."""

    # Whether a drafter attends by what the target's step built for its layers.
    reads_step_metadata = False

    # By slot. A drafter's speculator makes these, and fills them as it proposes.
    temperature: torch.Tensor
    seeds: torch.Tensor

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        method = vllm_config.speculative_config.speculator_config
        self.engine_config, self.device, self.req_states = vllm_config, device, req_states
        self.target_config = vllm_config.model_config
        self.options, self.budget, self.depth = method.options, method.budget, method.depth
        self.max_depth = self.options.max_depth or self.budget
        self.backend = step_backend(self.options, device)

        num_slots = vllm_config.scheduler_config.max_num_seqs
        self.tree = DraftTree.empty(num_slots, self.budget, device)
        self.spine_only = torch.zeros(num_slots, dtype=torch.bool, device=device)
        self._packed = torch.full_like(self.tree.tokens, -1)
        # The most nodes that will be verified of the trees being drafted. A graph is captured
        # outside `propose`, and so serves any width.
        self.width = self.budget
        # All ones during a dummy run, whose made-up slots may be those of live requests.
        self._slot_mask = torch.zeros((), dtype=torch.int64, device=device)
        self.memory: scorer.Memory | None = None
        if self.options.context_lookup:
            self.memory = scorer.Memory.empty(num_slots, self.target_config.max_model_len, device)
            self._weights = scorer.load_weights(device)
            # vLLM's own move between buffers, where a graph would not follow.
            self._prompt_lengths = torch.zeros(num_slots, dtype=torch.int32, device=device)

    def follow_graphs(self, query_lens: dict[int, int]) -> None:
        """Told the rows a request has in the target's graphs, with the most requests of each."""

    def reset_slot(self, slot: int, spine_only: bool) -> None:
        self.tree.tokens[slot].fill_(-1)
        self.spine_only[slot].fill_(spine_only)
        if self.memory is not None:
            self.memory.clear(slot)
            self._prompt_lengths[slot].fill_(int(self.req_states.prefill_len.np[slot]))

    def propose(
        self, *args: Any, num_speculative_tokens: int | None = None, **kwargs: Any
    ) -> torch.Tensor:
        """Returns the packed trees, [num_reqs, budget]."""
        self.width = self.budget if num_speculative_tokens is None else num_speculative_tokens
        if is_dummy := kwargs.get("dummy_run", False):
            self._slot_mask.fill_(-1)
        try:
            return self._packed[: self.draft(*args, **kwargs)]
        finally:
            self.width = self.budget
            if is_dummy:
                self._slot_mask.zero_()

    def draft(self, *args: Any, **kwargs: Any) -> int:
        """Call `write_trees` unless the width is 0, and return the number of requests."""
        raise NotImplementedError

    @timing.part("grow")
    def write_trees(self, edges: Edges | None, slots: torch.Tensor) -> None:
        idx_mapping = slots | self._slot_mask
        self._grow(edges, idx_mapping)
        pack(self.tree, idx_mapping, out=self._packed[: len(slots)])

    def _grow(self, edges: Edges | None, idx_mapping: torch.Tensor) -> None:
        batch, settings = (idx_mapping, self.spine_only), {"max_depth": self.max_depth}
        if self.memory is None:
            assert edges is not None
            grow_tree(self.tree, edges, *batch, **settings, backend=self.backend)
        else:
            known = self.memory, self._texts(), self._weights
            scorer.grow_scored_tree(
                self.tree, edges, *known, *batch, **settings, size=self.width, backend=self.backend
            )

    @timing.part("recycle")
    def recycle(self, step: TreeStep) -> None:
        """Before the step's tokens join the texts."""
        if self.memory is not None and step.predictions is not None:
            batch = step.idx_mapping[: step.num_trees], step.cu_num_logits
            known = self.memory, self._texts()
            scorer.recycle(self.tree, step.predictions, *known, *batch, backend=self.backend)

    def _texts(self) -> scorer.Texts:
        return scorer.Texts(
            self.req_states.all_token_ids.gpu,
            self.req_states.total_len.gpu,
            self._prompt_lengths,
            self.temperature,
            self.seeds,
            self.target_config.use_fp64_gumbel,
            self.target_config.get_vocab_size(),
        )
