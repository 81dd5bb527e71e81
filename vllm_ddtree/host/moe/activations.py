"""What an expert does between its two products, for each of vLLM's `MoEActivation`s."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

Activation = Callable[[torch.Tensor], torch.Tensor]

_PLAIN: dict[str, Activation] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}
_LIMIT = 7.0


def find_activation(
    name: str, limit: float | None = None, alpha: float | None = None, beta: float | None = None
) -> Activation | None:
    """Each reads only the settings that it reads in vLLM's `apply_moe_activation`."""
    if name == "swigluoai":  # gpt-oss, whose gate and up alternate
        return lambda x: _clamped(x[:, ::2], x[:, 1::2], _LIMIT, 1.702, 1.0)
    if name == "swigluoai_uninterleave" and limit is not None:
        return _gated(partial(_clamped, limit=limit, alpha=alpha or 1.0, beta=beta or 0.0))
    if name == "silu" and limit is not None:
        return _gated(partial(_clamped, limit=limit, alpha=1.0, beta=0.0))
    if name == "swiglustep":
        most = _LIMIT if limit is None else limit
        return _gated(lambda gate, up: F.silu(gate).clamp(max=most) * up.clamp(-most, most))
    plain = _PLAIN.get(name.removesuffix("_no_mul"))
    if plain is None or name.endswith("_no_mul"):
        return plain
    return _gated(lambda gate, up: plain(gate) * up)


def _gated(combine: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Activation:
    return lambda x: combine(*x.chunk(2, dim=1))


def _clamped(
    gate: torch.Tensor, up: torch.Tensor, limit: float, alpha: float, beta: float
) -> torch.Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)
