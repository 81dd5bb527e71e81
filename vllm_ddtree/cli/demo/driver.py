"""The demo's work inside its engines."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm_ddtree.cli.engines.driver import Session, render
from vllm_ddtree.cli.engines.workload import Workload

BONUS = "bonus"
_MAX_LOGPROBS = 20


@dataclass
class Step:
    """Node i is at index i - 1, and the root is node 0."""

    root: str
    labels: list[str]
    parents: list[int]
    origins: list[str]
    path: list[int]
    # For each token that reached the answer: the text that it added, and its origin.
    pieces: list[tuple[str, str]]


@dataclass
class Flip:
    position: int  # from 1
    plain: str
    ddtree: str
    logit_gap: float


def family(llm: Any) -> str | None:
    """The drafter's, if there is one."""
    spec = llm.llm_engine.vllm_config.speculative_config
    return None if spec.method is None else spec.speculator_config.family.name


def answer(llm: Any, workload: Workload) -> Iterator[Step]:
    """The steps of one request, as they happen."""
    from vllm_ddtree.tree import Origin

    tokenizer = llm.get_tokenizer()
    session = Session(llm, workload)
    text, count = "", 0
    llm.collective_rpc("ddtree_trace", args=(True,))
    for _ in session.steps():
        tokens = session.run.replies[0].tokens
        for traced in max(llm.collective_rpc("ddtree_trace", args=(True,)), key=len):
            if traced["request_id"] not in session.request_ids or count == len(tokens):
                continue
            origins = [Origin(origin).name.lower() for origin in traced["origins"]]
            step = Step(
                root=tokenizer.decode(tokens[:count][-1:]),
                labels=[tokenizer.decode([token]) for token in traced["tokens"]],
                parents=traced["parents"],
                origins=origins,
                path=traced["path"],
                pieces=[],
            )
            for origin in [*(origins[node - 1] for node in step.path), BONUS][
                : len(tokens) - count
            ]:
                count += 1
                # A character that spans tokens shows with its last one.
                longer = tokenizer.decode(tokens[:count], skip_special_tokens=True).rstrip("\ufffd")
                step.pieces.append((longer[len(text) :], origin))
                text = max(text, longer, key=len)
            yield step
    llm.collective_rpc("ddtree_trace", args=(False,))


def first_difference(llm: Any, workload: Workload, own: list[int], other: list[int]) -> Flip:
    """How far this engine's logit for the other answer's token was behind, where they part."""
    from vllm import SamplingParams

    index = next(i for i, (a, b) in enumerate(zip(own, other, strict=False)) if a != b)
    # Decoding again rounds as the first time did, which a prefill of the same tokens would not.
    params = SamplingParams(temperature=0, max_tokens=index + 1, logprobs=_MAX_LOGPROBS)
    prompt = render(llm, next(workload.requests()))
    logprobs = llm.generate([prompt], params, use_tqdm=False)[0].outputs[0].logprobs[index]
    gap = math.inf
    if other[index] in logprobs:
        gap = logprobs[own[index]].logprob - logprobs[other[index]].logprob
    decode = llm.get_tokenizer().decode
    return Flip(index + 1, decode([own[index]]), decode([other[index]]), gap)
