"""What the proposers of all drafter families share: noise, context lookup and the grower."""

import copy
from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.states import RequestState

from vllm_ddtree.spec_decode.observe import timing
from vllm_ddtree.spec_decode.packing import pack
from vllm_ddtree.spec_decode.propose import tables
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


class TreeProposer:
    """Mixed in ahead of one of vLLM's speculators, since its runner checks for their class.

    The speculator believes that it drafts a chain. An adapter turns its drafter's guesses into
    `Edges`, and calls `write_trees`.
    """

    _speculator_name = "DDTree"
    # Whether the drafter attends by what the target's step built for its layers.
    reads_step_metadata = False

    # The stock speculator's.
    model: nn.Module
    draft_model_config: ModelConfig
    input_buffers: InputBuffers
    max_num_reqs: int
    temperature: torch.Tensor
    seeds: torch.Tensor
    use_fp64_gumbel: bool

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        method = vllm_config.speculative_config.speculator_config
        self.engine_config = vllm_config
        self.req_states = req_states
        self.target_config = vllm_config.model_config
        self.options = method.options
        self.budget = method.budget
        self.depth = method.depth
        self.max_depth = self.options.max_depth or self.budget
        self.backend = step_backend(self.options, device)
        chain_config = copy.copy(vllm_config)
        chain_config.speculative_config = method.spec_config
        stock: Any = super()
        stock.__init__(chain_config, device)

        self.tree = DraftTree.empty(self.max_num_reqs, self.budget, device)
        self.spine_only = torch.zeros(self.max_num_reqs, dtype=torch.bool, device=device)
        self._packed = torch.full_like(self.tree.tokens, -1)
        # The most nodes that will be verified of the trees being drafted. A graph is captured
        # outside `propose`, and so serves any width.
        self.width = self.budget
        # All ones during a dummy run, whose made-up slots may be those of live requests.
        self._slot_mask = torch.zeros((), dtype=torch.int64, device=device)

    def load_model(self, target_model: nn.Module) -> None:
        stock: Any = super()
        stock.load_model(target_model)
        tables.check_vocabulary_map(self.model, self.draft_model_config)
        self._last_token = tables.num_readable_tokens(self.model, self.draft_model_config) - 1

    def keep_readable(self, token_ids: torch.Tensor) -> None:
        """A token that the drafter lacks becomes another, which costs that draft and no more."""
        token_ids.clamp_(0, self._last_token)

    def follow_graphs(self, query_lens: dict[int, int]) -> None:
        """Told the rows a request has in the target's graphs, with the most requests of each."""

    def reset_slot(self, slot: int, spine_only: bool) -> None:
        self.tree.tokens[slot].fill_(-1)
        self.spine_only[slot].fill_(spine_only)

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

    @property
    def useful_depth(self) -> int:
        """Deeper guesses cannot be among the nodes that will be verified."""
        return min(self.width, self.max_depth, self.depth)

    def draft(self, *args: Any, **kwargs: Any) -> int:
        """Run the stock speculator, and return the number of requests."""
        stock: Any = super()
        return len(stock.propose(*args, num_speculative_tokens=self.useful_depth, **kwargs))

    def noise(
        self, slots: torch.Tensor, positions: torch.Tensor, depths: torch.Tensor | int = 1
    ) -> Noise:
        """The noise with which the target will sample the tokens after these positions.

        `depths` counts from the last token that the guess took into account.
        """
        weights = noise_weights(self.temperature[slots], depths)
        return Noise(self.seeds[slots], positions, *weights, use_fp64=self.use_fp64_gumbel)

    def write_trees(self, edges: Edges, spine: Candidates, slots: torch.Tensor) -> None:
        """`spine` holds the candidates at each depth along the drafter's first choices."""
        idx_mapping = slots | self._slot_mask
        if self.options.context_lookup:
            edges = self._with_lookup(edges, spine, idx_mapping)
        with timing.part("grow"):
            self._grow(edges, idx_mapping)
            pack(self.tree, idx_mapping, out=self._packed[: len(slots)])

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
