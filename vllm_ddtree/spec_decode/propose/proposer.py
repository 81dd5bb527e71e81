"""What the proposers of all drafter families share: noise, context lookup and the grower."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.states import RequestState

from vllm_ddtree.spec_decode.observe import timing
from vllm_ddtree.spec_decode.packing import pack
from vllm_ddtree.spec_decode.startup.support import step_backend
from vllm_ddtree.tree import (
    Candidates,
    DraftTree,
    Edges,
    Noise,
    find_lookup,
    grow_tree,
    mix_in_lookup,
)
from vllm_ddtree.tree.calibration import noise_weights
from vllm_ddtree.tree.lookup.constants import LOOKAHEAD


class TreeProposer:
    """Mixed in ahead of one of vLLM's speculators, since its runner checks for their class.

    An adapter runs its drafter, turns the guesses into `Edges`, and calls `write_trees`.
    """

    _speculator_name = "DDTree"

    # The stock speculator's.
    max_num_reqs: int
    draft_tokens: torch.Tensor
    temperature: torch.Tensor
    seeds: torch.Tensor
    use_fp64_gumbel: bool

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        stock: Any = super()
        stock.__init__(vllm_config, device)
        method = vllm_config.speculative_config.speculator_config
        self.req_states = req_states
        self.target_config = vllm_config.model_config
        self.options = method.options
        self.budget = method.num_speculative_tokens
        self.depth = method.depth
        self.max_depth = self.options.max_depth or self.budget
        self.backend = step_backend(self.options, device)

        self.tree = DraftTree.empty(self.max_num_reqs, self.budget, device)
        self.spine_only = torch.zeros(self.max_num_reqs, dtype=torch.bool, device=device)
        # The most nodes that will be verified of the trees being drafted. A graph is captured
        # outside `propose`, and so serves any width.
        self._width = self.budget
        # All ones during a dummy run, whose made-up slots may be those of live requests.
        self._slot_mask = torch.zeros((), dtype=torch.int64, device=device)

    def reset_slot(self, slot: int, spine_only: bool) -> None:
        self.tree.tokens[slot].fill_(-1)
        self.spine_only[slot].fill_(spine_only)

    def propose(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Returns the packed trees, [num_reqs, budget]."""
        stock: Any = super()
        self._width = kwargs.get("num_speculative_tokens") or self.budget
        if is_dummy := kwargs.get("dummy_run", False):
            self._slot_mask.fill_(-1)
        try:
            return stock.propose(*args, **kwargs)
        finally:
            self._width = self.budget
            if is_dummy:
                self._slot_mask.zero_()

    @property
    def useful_depth(self) -> int:
        """Deeper guesses cannot change the nodes that will be verified, and the head is dear."""
        depth = min(self._width, self.max_depth)
        return min(max(depth, LOOKAHEAD) if self.options.context_lookup else depth, self.depth)

    def noise(self, slots: torch.Tensor, positions: torch.Tensor, depths: torch.Tensor) -> Noise:
        """The noise with which the target will sample the tokens at these positions."""
        weights = noise_weights(self.temperature[slots], depths)
        # A draw is keyed on the position before the token drawn.
        return Noise(self.seeds[slots], positions - 1, *weights, use_fp64=self.use_fp64_gumbel)

    def write_trees(self, edges: Edges, spine: Candidates, slots: torch.Tensor) -> None:
        """`spine` holds the candidates at each depth along the drafter's first choices."""
        idx_mapping = slots | self._slot_mask
        if self.options.context_lookup:
            edges = self._with_lookup(edges, spine, idx_mapping)
        with timing.part("grow"):
            self._grow(edges, idx_mapping)
            pack(self.tree, idx_mapping, out=self.draft_tokens[: len(slots)])

    @timing.part("lookup")
    def _with_lookup(self, edges: Edges, spine: Candidates, idx_mapping: torch.Tensor) -> Edges:
        lookup = find_lookup(
            self.req_states.all_token_ids.gpu,
            self.req_states.total_len.gpu,
            idx_mapping,
            self.temperature,
            spine,
            max_len=self.max_depth,
            backend=self.backend,
        )
        if self.target_config.is_multimodal_model:
            # A prompt may mark its media with ids that the embedding lacks.
            lookup.tokens.clamp_(-1, self.target_config.get_vocab_size() - 1)
        return mix_in_lookup(edges, lookup, backend=self.backend)

    def _grow(self, edges: Edges, idx_mapping: torch.Tensor) -> None:
        grow_tree(
            self.tree,
            edges,
            idx_mapping,
            self.spine_only,
            max_depth=self.max_depth,
            backend=self.backend,
        )
