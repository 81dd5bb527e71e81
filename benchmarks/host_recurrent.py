"""A tree's verify and commit in recurrent layers on the host, beside one step of plain decoding.

    python -m benchmarks.host_recurrent [--nodes 16] [--path 5]

Each run goes through many layers, so that the states come from memory, as in a model. `copy` reads
and writes each state once. The first ratio is for the layer's core, and the second has its two
projections too.
"""

import argparse
import time
from functools import partial

import torch

from benchmarks.host_attention import median_us
from vllm_ddtree._harness.recurrent_cases import PUBLISHED, RecurrentCase, bushy
from vllm_ddtree.host.linear import pack_linear
from vllm_ddtree.ops.recurrent import Recurrence

NUM_LAYERS = 48
HIDDEN_SIZES = {"Qwen3.5-27B": 5120, "Nemotron-H-8B": 4096, "Kimi Linear": 2304, "LFM3": 2048}


def projection_us(shape: Recurrence, hidden: int, num_nodes: int) -> list[float]:
    """For one row, and for a tree's."""
    sizes = [(shape.record_size + shape.output_size, hidden), (hidden, shape.output_size)] * 3
    layers = [pack_linear(torch.randn(size).bfloat16(), None, "cpp") for size in sizes]

    def project(inputs: list[torch.Tensor]) -> None:
        for layer, x in zip(layers, inputs, strict=True):
            layer(x)

    inputs = ([torch.randn(n, size[1]).bfloat16() for size in sizes] for n in (1, num_nodes))
    return [us / 3 for us in median_us([partial(project, x) for x in inputs], time.perf_counter)]


def touch(case: RecurrentCase) -> None:
    for layer in case.layers:
        (layer.windows if layer.states is None else layer.states)[1].neg_()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=16, help="rows, the root included")
    parser.add_argument("--path", type=int, default=5, help="accepted rows, the root included")
    args = parser.parse_args()
    print(f"{args.nodes} nodes, {torch.get_num_threads()} threads; times in us a layer")
    print(f"{'layer':<14} {'copy':>7} {'plain':>7} {'verify':>7} {'commit':>7}   core  layer")
    for name, shape in PUBLISHED.items():
        make = partial(RecurrentCase, shape, num_layers=NUM_LAYERS, dtype=torch.bfloat16)
        plain, tree = make([[-1]]), make([bushy(args.nodes, reach=4)], max_path=args.path)
        steps = plain.advance, tree.verify, tree.commit
        runs = [partial(touch, plain), *(partial(step, "cpp") for step in steps)]
        times = [us / NUM_LAYERS for us in median_us(runs, time.perf_counter)]
        cells = " ".join(f"{us:>7.0f}" for us in times)
        one, many = projection_us(shape, HIDDEN_SIZES[name], args.nodes)
        ratios = sum(times[2:]) / times[1], (sum(times[2:]) + many) / (times[1] + one)
        print(f"{name:<14} {cells} {ratios[0]:>6.2f} {ratios[1]:>6.2f}")


if __name__ == "__main__":
    main()
