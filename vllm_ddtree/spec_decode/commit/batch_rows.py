"""The batch's own rows, which the drafter reads next: token ids, positions and hidden states."""

from vllm_ddtree.spec_decode.commit import State
from vllm_ddtree.spec_decode.step import TreeStep


class BatchRows(State):
    """Gathers each path to the front of its request's rows, in place, for any stock drafter."""

    def commit(self, step: TreeStep) -> None:
        assert step.accepted is not None
        # A copy of a long prefill's rows too would raise the memory peak.
        sources = step.accepted.source_rows[: step.num_tree_rows]
        tensors = (step.input_ids, step.positions, *step.hidden_states)
        # All are read before any is written, since two may share their memory.
        paths = [rows.index_select(0, sources) for rows in tensors]
        for rows, path in zip(tensors, paths, strict=True):
            rows[: len(path)] = path
