"""A tree's verify and commit in recurrent layers on the host, beside one step of plain decoding.

    python -m benchmarks.host_recurrent [--nodes 16] [--path 5]

Only the layers' cores are timed, without their projections. Each run goes through all layers, so
that the states come from memory, as in a model. `copy` reads and writes each state once.
"""

import argparse
import time
from functools import partial

import torch

from benchmarks.host_attention import median_us
from vllm_ddtree._harness.recurrent_cases import PUBLISHED, RecurrentCase, bushy

NUM_LAYERS = 48


def touch(case: RecurrentCase) -> None:
    for layer in case.layers:
        (layer.windows if layer.states is None else layer.states)[1].neg_()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=16, help="rows, the root included")
    parser.add_argument("--path", type=int, default=5, help="accepted rows, the root included")
    args = parser.parse_args()
    print(f"{args.nodes} nodes, {torch.get_num_threads()} threads; times in us a layer")
    print(f"{'layer':<14} {'copy':>7} {'plain':>7} {'verify':>7} {'commit':>7} {'ratio':>6}")
    for name, shape in PUBLISHED.items():
        make = partial(RecurrentCase, shape, num_layers=NUM_LAYERS, dtype=torch.bfloat16)
        plain, tree = make([[-1]]), make([bushy(args.nodes, reach=4)], max_path=args.path)
        steps = plain.advance, tree.verify, tree.commit
        runs = [partial(touch, plain), *(partial(step, "cpp") for step in steps)]
        times = [us / NUM_LAYERS for us in median_us(runs, time.perf_counter)]
        cells = " ".join(f"{us:>7.0f}" for us in times)
        print(f"{name:<14} {cells} {sum(times[2:]) / times[1]:>6.2f}")


if __name__ == "__main__":
    main()
