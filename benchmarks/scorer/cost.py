"""What scoring and growing a tree cost on the host as the context grows.

python -m benchmarks.scorer.cost
"""

import argparse
import time
from statistics import median

import torch

from vllm_ddtree.tree import DraftTree, marginal_edges, scorer, top_candidates

_VOCAB, _DEPTH, _STEPS, _TOKENS_A_STEP = 49_152, 7, 300, 3
_FLUSH_BYTES = 2**27  # a model's weights pass through the caches between two steps


def microseconds(context: int, budget: int) -> tuple[float, float]:
    """Of the first step, which indexes the prompt, and of a later one. Tokens follow Zipf's law."""
    room = context + _STEPS * _TOKENS_A_STEP
    frequencies = 1 / torch.arange(1.0, _VOCAB + 1)
    text = frequencies.multinomial(room, replacement=True).int()[None]
    lengths, zero = torch.tensor([context], dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    texts = scorer.Texts(text, lengths, zero, zero.float(), zero.long(), False, _VOCAB)
    tree, memory = DraftTree.empty(1, budget, "cpu"), scorer.Memory.empty(1, room, "cpu")
    rows = torch.tensor([0, budget + 1], dtype=torch.int32)
    batch = scorer.load_weights("cpu"), zero, zero.bool()
    flush, times = torch.zeros(_FLUSH_BYTES // 4), []
    for _ in range(_STEPS):
        logits = frequencies[:1000].log() + 2 * torch.randn(max(_DEPTH, budget + 1), 1000)
        drafted = top_candidates(logits[:_DEPTH], 15, backend="cpp")
        predicted = top_candidates(logits, scorer.NUM_PREDICTIONS, backend="cpp")
        flush.sum()
        start = time.thread_time()
        edges = marginal_edges(drafted, 1, backend="cpp")
        scorer.grow_scored_tree(
            tree, edges, memory, texts, *batch, max_depth=budget, size=budget, backend="cpp"
        )
        scorer.recycle(tree, predicted, memory, texts, zero, rows, backend="cpp")
        times.append(1e6 * (time.thread_time() - start))
        lengths += _TOKENS_A_STEP
    return times[0], median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--contexts", type=int, nargs="+", default=[4096, 131_072])
    parser.add_argument("--budget", type=int, default=15)
    args = parser.parse_args()
    torch.manual_seed(0)
    microseconds(min(args.contexts), args.budget)  # loads the kernels
    print("| Context | First step, µs | Later steps, µs |\n| ---: | ---: | ---: |")
    for context in args.contexts:
        first, later = microseconds(context, args.budget)
        print(f"| {context:,} | {first:,.0f} | {later:,.0f} |")


if __name__ == "__main__":
    main()
