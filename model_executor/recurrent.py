"""vLLM's recurrent layers, able to hand a batch's leading rows to our ops.

Trees and the host platform both route rows this way. A layer's metadata is then an `OwnRows`, whose
`rest` is the metadata of the rows after it: another `OwnRows`, the stock kind, or None.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.v1.attention.backend import subclass_attention_backend

from vllm_ddtree.ops.recurrent import Inputs, Recurrence, Rule, StateLayer


@dataclass(slots=True)
class OwnRows(ABC):
    num_tokens: int
    rest: Any

    @abstractmethod
    def run(self, layer: "RoutedLayer", inputs: Inputs, out: torch.Tensor) -> None:
        """Both have `num_tokens` rows."""


class RoutedLayer(MambaBase):
    """Mixed into a stock layer, as its second base so that a loaded layer can change class."""

    prefix: str
    recurrence: Recurrence
    builders: tuple[type, ...] = ()  # mixed in ahead of the stock metadata builder
    stock_config: Callable[[Any], Any] | None = None  # changes the config that sizes its cache

    @abstractmethod
    def describe(self) -> Recurrence: ...

    @abstractmethod
    def weights(self) -> dict[str, torch.Tensor | None]:
        """The parameters of a `StateLayer`."""

    def state_layer(self) -> StateLayer:
        windows, *states = self.kv_cache
        return StateLayer(
            self.recurrence,
            windows=windows.transpose(1, 2) if is_conv_state_dim_first() else windows,
            states=states[0] if states else None,
            **self.weights(),
        )

    def get_attn_backend(self) -> type:
        return _backend(super().get_attn_backend(), self.builders)

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        config = self.stock_config(vllm_config) if self.stock_config else vllm_config
        return super().get_kv_cache_config(config)

    def route_rows(self, inputs: Inputs, out: torch.Tensor, stock: Callable[[int], object]) -> int:
        """Run our rows, and then `stock(the first row left)`. Returns how many rows were ours."""
        by_layer = get_forward_context().attn_metadata
        whole = rows = by_layer.get(self.prefix) if by_layer else None
        if not isinstance(rows, OwnRows):
            stock(0)
            return 0
        done = 0
        while isinstance(rows, OwnRows):
            own = slice(done, done + rows.num_tokens)
            rows.run(self, inputs.take(own), out[own])
            done, rows = own.stop, rows.rest
        if rows is not None:
            by_layer[self.prefix] = rows
            try:
                stock(done)
            finally:
                by_layer[self.prefix] = whole
        return done


class RoutedGatedDeltaNet(QwenGatedDeltaNetAttention, RoutedLayer):
    def describe(self) -> Recurrence:
        return Recurrence(
            Rule.DELTA,
            self.conv_dim // self.tp_size,
            self.conv_kernel_size,
            self.num_k_heads // self.tp_size,
            self.num_v_heads // self.tp_size,
            self.head_k_dim,
            self.head_v_dim,
            beta_scale=self.beta_scale,
        )

    def weights(self) -> dict[str, torch.Tensor | None]:
        return _convolution(self.conv1d) | {"rate": self.A_log, "gate_bias": self.dt_bias}

    def _forward_core(
        self, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        stock = super()._forward_core
        self.route_rows(
            Inputs(mixed_qkv, a, b),
            core_attn_out.flatten(1),
            lambda n: stock(mixed_qkv[n:], b[n:], a[n:], core_attn_out[n:]),
        )


class RoutedKimiDelta(KimiGatedDeltaNetAttention, RoutedLayer):
    def describe(self) -> Recurrence:
        heads, size = self.local_num_heads, self.head_dim
        sizes = 3 * heads * size, self.conv_size, heads, heads, size, size
        return Recurrence(Rule.DELTA, *sizes, size, decay_floor=self.gate_lower_bound or 0.0)

    def weights(self) -> dict[str, torch.Tensor | None]:
        return _convolution(self.conv1d) | {"rate": self.A_log, "gate_bias": self.dt_bias}

    @eager_break_during_capture
    def _forward(
        self,
        mixed_qkv: torch.Tensor,
        g1: torch.Tensor,
        g2: torch.Tensor,
        beta: torch.Tensor,
        core_attn_out: torch.Tensor,
    ) -> None:
        stock = super()._forward
        done = self.route_rows(
            Inputs(mixed_qkv, g1[0].flatten(1), beta[0]),
            core_attn_out[0].flatten(1),
            lambda n: stock(mixed_qkv[n:], g1[:, n:], g2[n:], beta[:, n:], core_attn_out[:, n:]),
        )
        if done:  # the stock core ends with the output gate
            core_attn_out[:, :done] = self.o_norm(core_attn_out[:, :done], g2[:done])


class RoutedMamba2(MambaMixer2, RoutedLayer):
    def describe(self) -> Recurrence:
        heads = self.n_groups // self.tp_size, self.num_heads // self.tp_size
        sizes = self.ssm_state_size, self.head_dim
        return Recurrence(Rule.SSM, self.tped_conv_size, self.conv_kernel_size, *heads, *sizes)

    def weights(self) -> dict[str, torch.Tensor | None]:
        own = {"rate": self.A, "gate_bias": self.dt_bias, "skip": self.D}
        return _convolution(self.conv1d) | own

    def conv_ssm_forward(self, projected_states: torch.Tensor, output: torch.Tensor) -> None:
        sizes = self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size
        _, x, dt = projected_states.split(sizes, dim=-1)
        stock = super().conv_ssm_forward
        self.route_rows(Inputs(x, dt), output, lambda n: stock(projected_states[n:], output[n:]))


class RoutedShortConv(ShortConv, RoutedLayer):
    def describe(self) -> Recurrence:
        return Recurrence(Rule.NONE, len(self.conv.weight), self.L_cache)

    def weights(self) -> dict[str, torch.Tensor | None]:
        return _convolution(self.conv)

    def forward_cuda(self, hidden_states: torch.Tensor, output: torch.Tensor) -> None:
        # The projections must see all rows at once, since LoRA picks adapters by row.
        projected = self.in_proj(hidden_states)[0]
        before, after, x = projected.chunk(3, dim=-1)
        mixed = x.new_zeros(x.shape)

        def stock(n: int) -> None:
            names = "prefix", "kv_cache", "conv", "_checkpoint_exporter"
            core = SimpleNamespace(**{name: getattr(self, name) for name in names})
            core.in_proj = core.out_proj = lambda rows: (rows, None)
            ShortConv.forward_cuda(core, projected[n:], mixed[n:])

        done = self.route_rows(Inputs(before * x), mixed, stock)
        mixed[:done] *= after[:done]
        output.copy_(self.out_proj(mixed)[0])


_ROUTED: dict[type, type] = {
    QwenGatedDeltaNetAttention: RoutedGatedDeltaNet,
    KimiGatedDeltaNetAttention: RoutedKimiDelta,
    MambaMixer2: RoutedMamba2,
    ShortConv: RoutedShortConv,
}


def can_route(layer: nn.Module) -> bool:
    """A subclass may compute something else, and ReplaySSM keeps its state another way."""
    is_known = type(layer) in _ROUTED or isinstance(layer, RoutedLayer)
    is_silu = getattr(layer, "activation", "silu") in ("silu", "swish")
    return is_known and is_silu and not layer.use_replayssm


def route(layer: nn.Module) -> RoutedLayer:
    """Make `layer` a `RoutedLayer`, in place."""
    if not isinstance(layer, RoutedLayer):
        layer.__class__ = _ROUTED[type(layer)]
        layer.recurrence = layer.describe()
        layer.enable_fused_gdn_spec_decode = False  # that path goes round the core
    return layer


def _convolution(linear: nn.Module) -> dict[str, torch.Tensor | None]:
    return {"taps": linear.weight[:, 0], "bias": linear.bias}


@cache
def _backend(stock: Any, builders: tuple[type, ...]) -> type:
    # The builder stays a subclass of the stock one, or vLLM would not give it the draft counts.
    builder = stock.get_builder_cls()
    mixed = type(f"Routed{builder.__name__}", (*builders, builder), {})
    return subclass_attention_backend("Routed", stock, mixed)
