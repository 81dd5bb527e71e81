"""What a plain decoding step costs on the host platform, beside its matrix products alone.

    python -m benchmarks.host_step [--model NAME] [--dtype float32]

The products are timed with the platform's own kernel and with oneDNN's, each on packed weights.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch

ROW_COUNTS = (1, 4, 8, 16, 32, 64)


def weights_of(worker) -> list[torch.Tensor]:
    from vllm.model_executor.layers.linear import LinearBase

    model = worker.get_model()
    linears = [module for module in model.modules() if isinstance(module, LinearBase)]
    return [layer.weight for layer in (*linears, model.lm_head)]


def products(weights: list[torch.Tensor], backend: str) -> Callable[[int], Callable[[], None]]:
    """For a row count, a function that multiplies by every weight once."""
    from vllm_ddtree.host.linear import pack_linear

    linears = [pack_linear(weight, None, backend) for weight in weights]

    def with_rows(num_rows: int) -> Callable[[], None]:
        sizes = {weight.shape[1] for weight in weights}
        inputs = {size: torch.randn(num_rows, size, dtype=weights[0].dtype) for size in sizes}
        calls = [(linear, inputs[w.shape[1]]) for linear, w in zip(linears, weights, strict=True)]

        def run() -> None:
            for linear, x in calls:
                linear(x)

        return run

    return with_rows


def median_ms(runs: list[Callable[[], object]], rounds: int, clock: Callable) -> list[float]:
    """The runs take turns, so that a drift in the machine's speed reaches all alike."""
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, times in zip(runs, samples, strict=True):
            run()  # the others have flushed its code and data from the caches
            start = clock()
            run()
            times.append(1e3 * (clock() - start))
    return [statistics.median(times) for times in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--context", type=int, default=128, help="prompt tokens")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter

    os.environ.update(VLLM_DDTREE_PLATFORM="cpu", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from vllm import LLM, SamplingParams

    from vllm_ddtree.host.backend import host_backend

    num_steps = 2 * args.rounds + 8
    llm = LLM(args.model, dtype=args.dtype, max_model_len=args.context + num_steps)
    (weights,) = llm.collective_rpc(weights_of)
    ours, onednn = products(weights, host_backend()), products(weights, "torch")

    engine = llm.llm_engine
    params = SamplingParams(temperature=0, max_tokens=num_steps, ignore_eos=True)
    llm.enqueue({"prompt_token_ids": list(range(100, 100 + args.context))}, params, use_tqdm=False)
    for _ in range(4):
        engine.step()
    step, own, peer = median_ms([engine.step, ours(1), onednn(1)], args.rounds, clock)
    if not engine.has_unfinished_requests():
        raise RuntimeError("the request ended early, so some timed steps did no work")

    print(
        f"{args.model}, {args.dtype}, {torch.get_num_threads()} threads, {host_backend()} kernels"
    )
    print(f"plain step: {step:.2f} ms")
    print(f"  {step / own:.2f} times its matrix products alone ({own:.2f} ms)")
    print(f"  {step / peer:.2f} times the same products by oneDNN ({peer:.2f} ms)")
    print(f"\n{'rows':>4} {'ours, ms':>9} {'oneDNN, ms':>11} {'speed-up':>9}")
    for num_rows in ROW_COUNTS:
        own, peer = median_ms([ours(num_rows), onednn(num_rows)], max(3, args.rounds // 4), clock)
        print(f"{num_rows:>4} {own:>9.2f} {peer:>11.2f} {peer / own:>9.2f}")


if __name__ == "__main__":
    main()
