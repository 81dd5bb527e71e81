"""Runs workloads. Each function takes the `LLM`, and so is called in the engine's process."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from vllm_ddtree.cli.engines.machine import cpu_name
from vllm_ddtree.cli.engines.workload import Reply, Request, Run, Workload
from vllm_ddtree.cli.errors import CommandError, one_line

# Saved results group the step timer's parts under these keys.
_STORED_AS = dict.fromkeys(("rank", "recycle", "grow", "layout"), "build") | {
    "commit": "compaction"
}


def describe(llm: Any) -> dict[str, str]:
    from vllm.platforms import current_platform

    config = llm.llm_engine.vllm_config
    device = cpu_name()
    if current_platform.device_type != "cpu":
        device = f"{config.parallel_config.world_size} x {current_platform.get_device_name()}"
    return {"device": device, "dtype": str(config.model_config.dtype).removeprefix("torch.")}


def render(llm: Any, request: Request) -> dict[str, Any]:
    """The request's prompt as the engine takes it."""
    from vllm.renderers import ChatParams

    try:
        if isinstance(request.prompt, str):
            (rendered,) = llm.renderer.render_cmpl([{"prompt": request.prompt}])
        else:
            params = ChatParams(chat_template_kwargs={"add_generation_prompt": True})
            _, (rendered,) = llm.renderer.render_chat([request.prompt], params)
    except Exception as error:
        problem = one_line(error)
        if "chat template" in problem:
            problem = "the model has no chat template; pass --raw, with prompts of plain text"
        raise CommandError(f"{request} cannot be used: {problem}") from None
    length, limit = len(rendered["prompt_token_ids"]), llm.model_config.max_model_len
    if length >= limit:
        raise CommandError(
            f"{request} has {length} tokens, which leaves no room for an answer in "
            f"the engine's {limit}; shorten it or raise --max-model-len"
        )
    return {**rendered, "cache_salt": request.cache_salt}


class Session:
    """One pass over a workload. Prompts are rendered before the clock starts."""

    def __init__(self, llm: Any, workload: Workload, ignore_eos: bool = False) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self._engine = llm.llm_engine
        self._concurrency = workload.concurrency
        self._waiting: deque[tuple[str, Any, Any]] = deque()
        for index, request in enumerate(workload.requests()):
            params = SamplingParams(
                temperature=workload.temperature,
                max_tokens=workload.max_tokens,
                seed=request.seed if workload.temperature else None,
                ignore_eos=ignore_eos,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
            )
            self._waiting.append((str(index), render(llm, request), params))
        self.prompt_lengths = [len(prompt["prompt_token_ids"]) for _, prompt, _ in self._waiting]
        # The names under which the workers know the requests.
        self.request_ids: list[str] = []
        self.run = Run([], 0.0, 0)

    def steps(self) -> Iterator[None]:
        """Yields after each step of the engine, with `run` up to date."""
        replies, sent_at = self.run.replies, []
        start, running, steps = time.perf_counter(), 0, 0
        while running or self._waiting:
            while self._waiting and running < self._concurrency:
                sent_at.append(time.perf_counter())
                self.request_ids.append(self._engine.add_request(*self._waiting.popleft()))
                replies.append(Reply([], 0.0, 0.0))
                running += 1
            outputs = self._engine.step()
            now = time.perf_counter()
            for output in outputs:
                index = int(output.request_id)
                reply = replies[index]
                reply.seconds = now - sent_at[index]
                if reply.tokens:
                    steps += 1
                else:
                    reply.first_token_seconds = reply.seconds
                reply.tokens += output.outputs[0].token_ids
                running -= output.finished
            self.run.seconds, self.run.steps = now - start, steps
            yield

    def finish(self) -> Run:
        for _ in self.steps():
            pass
        return self.run


def run(llm: Any, workload: Workload) -> Run:
    return Session(llm, workload).finish()


def time_parts(llm: Any, workload: Workload) -> dict[str, float]:
    """Milliseconds by part of a mean decode step. Slows the engine while it runs."""
    from vllm_ddtree.spec_decode.observe import timing

    session = Session(llm, workload)
    llm.collective_rpc(timing.start_breakdown)
    try:
        session.finish()
    finally:
        steps = llm.collective_rpc(timing.stop_breakdown)[-1]
    means: dict[str, float] = defaultdict(float)
    for step in steps:
        for part, seconds in step.items():
            means[_STORED_AS.get(part, part)] += 1000 * seconds / len(steps)
    return dict(means)
