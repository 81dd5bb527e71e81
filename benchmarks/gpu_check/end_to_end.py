"""The demo pair in real engines: trees against plain vLLM, eagerly and with all defaults on."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.gpu_check.report import Report, one_line
from benchmarks.gpu_check.rig import Rig

_QUESTIONS = (
    "Write a Python function that reverses a linked list.",
    "What is the capital of France?",
    "A train covers 120 km in 2 hours. How far does it go in 5 hours? Think step by step.",
    "Summarise this: " + "The committee met on Monday and put off its decision again. " * 12,
    "List five fruits.",
)
_MIN_ACCEPTANCE = 1.2
# A fault in the drafter's graph costs no token, only acceptance.
_MIN_SHARE_OF_EAGER = 0.85


@dataclass(frozen=True)
class Plan:
    backends: tuple[str | None, ...] = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN")
    compiled: dict[str, Any] = field(default_factory=dict)  # vLLM's defaults
    # The kernel checks leave a CUDA context on the device.
    memory: dict[str, Any] = field(default_factory=lambda: {"gpu_memory_utilization": 0.6})
    max_tokens: int = 96


@dataclass
class Run:
    prompts: list[list[int]]
    answers: list[list[int]]
    acceptance: float = 1.0
    num_off_spine: int = 0
    num_replays: int = 0


def check(rig: Rig, report: Report, plan: Plan | None = None) -> None:
    if find_spec("vllm") is None:
        report.note("vLLM is not installed, so no engine was checked.")
        return
    plan = plan or Plan()
    report.table(
        "End to end",
        *("Attention", "Mode", "Same answers", "Worst gap", "Acceptance", "Replays", "Verdict"),
        note="A gap is how far a token's logit is below the best, as plain vLLM scores it.",
    )
    torch.cuda.empty_cache()
    ran = [_check_backend(rig, report, plan, backend) for backend in plan.backends]
    if not any(ran):
        raise RuntimeError("plain vLLM started with no attention back end")


def _check_backend(rig: Rig, report: Report, plan: Plan, backend: str | None) -> bool:
    from vllm_ddtree.cli.engines.local import Engine
    from vllm_ddtree.cli.errors import CommandError
    from vllm_ddtree.cli.options import DEMO_DRAFTER, DEMO_TARGET

    label = backend or "default"
    shared = {"model": DEMO_TARGET, "dtype": rig.dtype, "attention_backend": backend}
    shared |= {"max_model_len": 512, "max_num_seqs": 4, **plan.memory}
    spec = {"method": "ddtree", "model": DEMO_DRAFTER, "num_speculative_tokens": 15}
    shared_trees = shared | {
        "speculative_config": spec | {"speculator_options": {"budget_policy": "fixed"}}
    }
    # The judge stays up beside the others, so its cache is small.
    small = {"kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.1}
    with Engine("plain", shared | small | {"enforce_eager": True}) as plain:
        try:
            expected = plain.call(_generate, plan.max_tokens)
        except CommandError as error:
            report.row(label, "plain", *[""] * 4, f"skipped: {one_line(error)}")
            return False
        floor = _MIN_ACCEPTANCE
        for mode, settings in (("eager", {"enforce_eager": True}), ("compiled", plan.compiled)):
            name = f"{label}, {mode}"
            with report.guard(name), Engine(name, shared_trees | settings) as engine:
                run = engine.call(_generate, plan.max_tokens)
                gap = plain.call(_worst_gap, run.prompts, run.answers)
                wants_graphs = mode == "compiled" and rig.device == "cuda"
                verdict = report.verdict(name, judge, run, gap, rig.dtype, floor, wants_graphs)
                same = sum(a == b for a, b in zip(run.answers, expected.answers, strict=True))
                figures = f"{gap:.3f}", f"{run.acceptance:.2f}", run.num_replays
                report.row(label, mode, f"{same} of {len(run.answers)}", *figures, verdict)
                floor = max(floor, _MIN_SHARE_OF_EAGER * run.acceptance)
    return True


def judge(run: Run, gap: float, dtype: torch.dtype, floor: float, wants_graphs: bool) -> None:
    # In 16 bits a near tie may flip: the demo's logits are spaced 0.125 apart in bfloat16.
    if not gap <= (1e-3 if dtype == torch.float32 else 0.5):
        raise AssertionError(f"a token is {gap:.3f} below plain vLLM's choice")
    if run.acceptance < floor or not run.num_off_spine:
        raise AssertionError(
            f"acceptance is {run.acceptance:.2f}, with {run.num_off_spine} nodes off the spine; "
            f"expected at least {floor:.2f}, and some"
        )
    if wants_graphs and not run.num_replays:
        raise AssertionError("no step ran in a full CUDA graph")


def _generate(llm: Any, max_tokens: int) -> Run:
    """One request more than fits, and unequal lengths, so that batches are mixed and padded."""
    from vllm import SamplingParams

    from vllm_ddtree._harness.engine import runner_of

    chats = [[{"role": "user", "content": question}] for question in _QUESTIONS]
    params = [
        SamplingParams(temperature=0, max_tokens=max_tokens * (index + 2) // (len(chats) + 1))
        for index in range(len(chats))
    ]
    has_trees = llm.llm_engine.vllm_config.speculative_config is not None
    manager = runner_of(llm).cudagraph_manager
    if has_trees:
        llm.collective_rpc("ddtree_trace", args=(True,))
    with patch.object(manager, "run_fullgraph", wraps=manager.run_fullgraph) as replay:
        outputs = llm.chat(chats, params, use_tqdm=False)
    answers = [list(output.outputs[0].token_ids) for output in outputs]
    run = Run([output.prompt_token_ids for output in outputs], answers)
    if has_trees:
        steps = [s for s in llm.collective_rpc("ddtree_trace", args=(False,))[0] if s["tokens"]]
        run.acceptance = 1 + sum(len(step["path"]) for step in steps) / len(steps)
        run.num_off_spine = sum(s["origins"][node - 1] != 0 for s in steps for node in s["path"])
        run.num_replays = replay.call_count
    return run


def _worst_gap(llm: Any, prompts: list[list[int]], answers: list[list[int]]) -> float:
    from vllm import SamplingParams

    texts = [{"prompt_token_ids": p + a} for p, a in zip(prompts, answers, strict=True)]
    outputs = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False)
    return max(
        max(entry.logprob for entry in scores.values()) - scores[token].logprob
        for answer, output in zip(answers, outputs, strict=True)
        for token, scores in zip(answer, output.prompt_logprobs[-len(answer) :], strict=True)
    )
