"""The arithmetic of routed experts. Each chosen expert is read once a call."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from vllm_ddtree.host.moe.activations import Activation
from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.ops.native import kernel, pack

_CHUNK_TOKENS = 1024  # bounds the working space, which holds a float32 row for every choice


class Projection(NamedTuple):
    weights: torch.Tensor  # [num_local_experts, outputs, inputs]
    biases: torch.Tensor | None = None  # [num_local_experts, outputs]


@dataclass(frozen=True, slots=True)
class Experts:
    up: Projection  # with the gate, if there is one
    down: Projection
    activation: Activation
    backend: Backend
    weighs_input: bool = False  # the router's weight scales an expert's input, not its output

    def __call__(
        self,
        x: torch.Tensor,  # [num_tokens, hidden]
        topk_weights: torch.Tensor,  # [num_tokens, k]
        topk_ids: torch.Tensor,  # [num_tokens, k]; -1 in a padding row
        expert_map: torch.Tensor | None,  # [num_experts]: the local index, or -1 on another rank
    ) -> torch.Tensor:
        """The weighted sum of each token's local experts."""
        if len(x) > _CHUNK_TOKENS:
            parts = (tensor.split(_CHUNK_TOKENS) for tensor in (x, topk_weights, topk_ids))
            return torch.cat([self(a, b, c, expert_map) for a, b, c in zip(*parts, strict=True)])
        ids, weights = topk_ids.flatten(), topk_weights[..., None]
        if expert_map is not None:
            ids = torch.where(ids >= 0, expert_map[ids], -1)
        if self.weighs_input:
            x = (x[:, None] * weights).flatten(0, 1).to(x.dtype)
        multiply = _multiply_natively if self.backend == "cpp" else _multiply
        activated = self.activation(multiply(x, ids, self.up)).to(x.dtype)
        results = multiply(activated, ids, self.down).unflatten(0, topk_ids.shape)
        return (results if self.weighs_input else results.mul_(weights)).sum(1).to(x.dtype)


def _multiply(x: torch.Tensor, ids: torch.Tensor, projection: Projection) -> torch.Tensor:
    """Float32 [len(ids), outputs], zero where an id is -1. Each row of `x` has as many ids."""
    weights, biases = projection
    out = x.new_zeros(len(ids), weights.shape[1], dtype=torch.float32)
    for expert in ids[ids >= 0].unique().tolist():
        choices = (ids == expert).nonzero().flatten()
        rows = x[choices // (len(ids) // len(x))]
        bias = None if biases is None else biases[expert].to(x.dtype)
        out[choices] = F.linear(rows, weights[expert].to(x.dtype), bias).float()
    return out


def _multiply_natively(x: torch.Tensor, ids: torch.Tensor, projection: Projection) -> torch.Tensor:
    weights = projection.weights.contiguous()
    biases = None if projection.biases is None else projection.biases.contiguous()
    num_experts, num_outputs, num_inputs = weights.shape
    if x.shape[1] != num_inputs:
        raise ValueError(f"the input has {x.shape[1]} features, but the experts have {num_inputs}")
    out = x.new_zeros(len(ids), num_outputs, dtype=torch.float32)
    if not out.numel():
        return out
    if (last := int(ids.max())) >= num_experts:
        raise ValueError(f"the router chose expert {last}, but this rank has {num_experts}")
    x = (x if x.dtype == weights.dtype == torch.bfloat16 else x.float()).contiguous()
    ids = ids.contiguous()
    choices = pack(ids, len(ids), len(ids) // len(x))
    fields = pack(weights, biases, *weights.shape) + choices + pack(x, out)
    kernel("experts", "multiply_by_expert")(fields)
    return out
