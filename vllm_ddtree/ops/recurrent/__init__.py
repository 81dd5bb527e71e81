"""Trees through recurrent layers, from one state a request.

`verify` scores a tree from its request's state, which it leaves alone, and records the rows'
inputs. `commit` replays the accepted path from those records.
"""

import torch

from vllm_ddtree.ops.backend import Backend, implementation
from vllm_ddtree.ops.recurrent.inputs import Inputs, Recurrence, Rule, StateBatch, StateLayer
from vllm_ddtree.ops.recurrent.table import StateTable

__all__ = [
    "Inputs",
    "Recurrence",
    "Rule",
    "StateBatch",
    "StateLayer",
    "StateTable",
    "advance",
    "commit",
    "verify",
]


def verify(
    layer: StateLayer,
    inputs: Inputs,
    out: torch.Tensor,  # [T, output_size]
    record: torch.Tensor,  # [T or more, record_size], dense
    batch: StateBatch,
    parent_rows: torch.Tensor,  # [T] int32, as `lay_out` writes them
    ancestors: torch.Tensor,  # [T, words] int32, likewise
    *,
    backend: Backend,
) -> None:
    """Each row gets the output that it would have after its ancestors alone."""
    if len(record) < len(out):
        raise ValueError(f"a step has {len(out)} rows of trees, but the records hold {len(record)}")
    implementation(__name__, backend).verify(
        layer, inputs, out, record, batch, parent_rows, ancestors
    )


def commit(
    table: StateTable,
    query_start_loc: torch.Tensor,  # [R + 1] int32
    seq_lens: torch.Tensor,  # [R] int32, with all of the tree's rows
    source_rows: torch.Tensor,  # [T] int32: at a request's row d, its path's row of depth d
    num_sampled: torch.Tensor,  # [R] int32: the path's rows, the root included
    *,
    backend: Backend,
) -> None:
    """Advance every layer along each path, and store it as plain decoding would have.

    That is in the block of the path's last token, and in each block that the path completes.
    """
    implementation(__name__, backend).commit(
        table, query_start_loc, seq_lens, source_rows, num_sampled
    )


def advance(
    layer: StateLayer,
    inputs: Inputs,
    out: torch.Tensor,
    batch: StateBatch,
    num_accepted: torch.Tensor | None = None,  # [R] int32, of the step before
    num_drafts: torch.Tensor | None = None,  # [R] int32
    *,
    backend: Backend,
) -> None:
    """Take each request's rows in order, as vLLM's own kernels do. Only for a CPU.

    A request with drafts stores its state after row `i` in the `i`th block from its own, and keeps
    all its rows in the window. The next step starts from where `num_accepted` says.
    """
    implementation(__name__, backend).advance(layer, inputs, out, batch, num_accepted, num_drafts)
