"""Steps of recurrent layers, in pages like vLLM's, for checks and timings of their ops."""

import random
from collections.abc import Sequence
from itertools import accumulate

import torch

from vllm_ddtree.ops import recurrent
from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.ops.recurrent import Recurrence, Rule, StateBatch, StateLayer, StateTable


def recurrence(
    rule: Rule, key_heads: int, value_heads: int, key_size: int, value_size: int, **more: float
) -> Recurrence:
    channels = 2 * key_heads * key_size + value_heads * value_size
    sizes = channels, 4, key_heads, value_heads, key_size, value_size
    return Recurrence(rule, *sizes, **more)  # type: ignore[arg-type]


PUBLISHED = {
    "Qwen3.5-27B": recurrence(Rule.DELTA, 16, 48, 128, 128),
    "Nemotron-H-8B": recurrence(Rule.SSM, 8, 128, 128, 64),
    "Kimi Linear": recurrence(Rule.DELTA, 32, 32, 128, 128, decay_size=128),
    "LFM3": Recurrence(Rule.NONE, 2048, 3),
}


def bushy(num_nodes: int, seed: int = 0, reach: int = 6) -> list[int]:
    """Each node's parent, -1 at the root: one of the `reach` nodes before it. 1 gives a chain."""
    rng = random.Random(seed)
    return [max(node - 1 - rng.randrange(reach), 0) if node else -1 for node in range(num_nodes)]


class RecurrentCase:
    """Equal arguments give equal tensors on every device. Blocks without a state hold NaN.

    A tree may be empty, as is a request that pads a batch. Each path goes to its tree's last node,
    but stops after `max_path` rows.
    """

    def __init__(
        self,
        shape: Recurrence,
        trees: Sequence[Sequence[int]],
        *,
        num_before: Sequence[int] | None = None,
        block_size: int = 1024,
        num_layers: int = 1,
        max_path: int | None = None,
        dtype: torch.dtype = torch.float32,
        state_dtype: torch.dtype = torch.float32,
        channels_first: bool = False,
        device: str = "cpu",
        seed: int = 0,
    ) -> None:
        self._generator, self._device = torch.Generator().manual_seed(seed), device
        starts = [0, *accumulate(map(len, trees))]
        before = num_before or [5] * len(trees)
        lengths = [len(tree) and len(tree) + n for tree, n in zip(trees, before, strict=True)]
        self._lay_out(trees, starts, max_path)
        columns = (max(lengths) - 1) // block_size + 1
        blocks = torch.randperm(len(trees) * columns, generator=self._generator) + 1
        self.batch = StateBatch(
            self._ints(blocks.view(-1, columns).tolist()),
            self._ints(starts),
            self._ints(lengths),
            block_size,
            max(map(len, trees)),
        )
        held = [
            int(blocks[i * columns + (n - 1) // block_size]) for i, n in enumerate(lengths) if n
        ]
        pages = len(blocks) + 1, held, dtype, state_dtype, channels_first
        self.layers = [self._layer(shape, *pages) for _ in range(num_layers)]

        # As in a model, the inputs are slices of a wider projection.
        projected = self._normal(starts[-1], shape.record_size + 8).to(dtype)
        self.inputs = shape.split(projected[:, :-8])
        self.out = projected.new_full((num_layers, starts[-1], shape.output_size), torch.nan)
        self.records = projected.new_full((num_layers, starts[-1], shape.record_size), torch.nan)
        tables = [self.batch.block_table] * num_layers
        self.table = StateTable(self.layers, list(self.records), tables, block_size)

    def verify(self, backend: Backend) -> None:
        for layer, out, record in zip(self.layers, self.out, self.records, strict=True):
            masks = self.parent_rows, self.ancestors
            recurrent.verify(layer, self.inputs, out, record, self.batch, *masks, backend=backend)

    def commit(self, backend: Backend) -> None:
        lengths = self.batch.query_start_loc, self.batch.seq_lens
        recurrent.commit(self.table, *lengths, self.source_rows, self.num_sampled, backend=backend)

    def advance(self, backend: Backend, *chains: torch.Tensor) -> None:
        for layer, out in zip(self.layers, self.out, strict=True):
            recurrent.advance(layer, self.inputs, out, self.batch, *chains, backend=backend)

    def assert_close(self, expected: "RecurrentCase") -> None:
        """In the outputs, and in every block. The bounds are shares of the largest value."""
        for found, want in zip(self._written(), expected._written(), strict=True):
            bound = 2e-5 if want.dtype == torch.float32 else torch.finfo(want.dtype).eps
            bound *= float(want.nan_to_num().abs().max())
            torch.testing.assert_close(found.cpu(), want, atol=bound, rtol=0, equal_nan=True)

    def _written(self) -> list[torch.Tensor]:
        caches = [cache for layer in self.layers for cache in (layer.windows, layer.states)]
        return [self.out, self.records, *(cache for cache in caches if cache is not None)]

    def _lay_out(
        self, trees: Sequence[Sequence[int]], starts: list[int], max_path: int | None
    ) -> None:
        num_words = (max(map(len, trees)) + 31) // 32
        parent_rows, words, sources, counts = [], [], list(range(starts[-1])), []
        for start, tree in zip(starts, trees, strict=False):
            paths: list[list[int]] = []
            for node, parent in enumerate(tree):
                paths.append([*(paths[parent] if node else ()), node])
                parent_rows.append(start + parent if node else -1)
                bits = sum(1 << ancestor for ancestor in paths[-1])
                words.append([(bits >> 32 * word) % 2**32 for word in range(num_words)])
            path = paths[-1][:max_path] if paths else []
            sources[start : start + len(path)] = [start + node for node in path]
            counts.append(len(path))
        self.parent_rows, self.ancestors = self._ints(parent_rows), self._ints(words)
        self.source_rows, self.num_sampled = self._ints(sources), self._ints(counts)

    def _layer(
        self,
        shape: Recurrence,
        num_blocks: int,
        held: list[int],
        dtype: torch.dtype,
        state_dtype: torch.dtype,
        channels_first: bool,
    ) -> StateLayer:
        channels, heads, rows = shape.num_channels, shape.num_value_heads, shape.num_taps + 4
        window = (channels, rows) if channels_first else (rows, channels)
        windows = torch.full((num_blocks, *window), torch.nan, dtype=dtype, device=self._device)
        windows[held] = self._normal(len(held), *window).to(dtype)
        taps = (self._normal(channels, shape.num_taps) / 2).to(dtype)
        bias = None if shape.rule == Rule.DELTA else self._normal(channels).to(dtype)
        layer = StateLayer(shape, taps, bias, windows.mT if channels_first else windows)
        if heads:
            state = heads, shape.value_size, shape.key_size
            pages = taps.new_full((num_blocks, heads + 1, *state[1:]), torch.nan, dtype=state_dtype)
            layer.states = pages[:, 1:]
            layer.states[held] = self._normal(len(held), *state).to(state_dtype)
            # From heads that forget next to nothing, to heads that forget all at each token.
            rate = torch.linspace(-6, 4, heads, device=self._device)
            layer.rate = -rate.exp() if shape.rule == Rule.SSM else rate
            layer.gate_bias = self._normal(heads * shape.decay_size).to(dtype)
            layer.skip = self._normal(heads).to(dtype) if shape.rule == Rule.SSM else None
        return layer

    def _normal(self, *size: int) -> torch.Tensor:
        return torch.randn(size, generator=self._generator).to(self._device)

    def _ints(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values).int().to(self._device)
