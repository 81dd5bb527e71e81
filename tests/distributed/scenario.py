"""One workload for the miniature K2.6, run on whatever layout the caller asks for."""

import asyncio
import os
import random
import signal
from contextlib import nullcontext
from dataclasses import dataclass, field

from tests.distributed.ray_cluster import ray_cluster
from vllm_ddtree._harness.miniatures.kimi import TOKEN_IDS

BUDGET = 15
PAGE = 16
NUM_TURNS = 8
ENGINE = {
    "dtype": "float32",
    "block_size": PAGE,
    "max_model_len": 512,
    "max_num_seqs": 4,
    # Prompts are cut into chunks but trees never are, so every layout verifies the same trees.
    "max_num_batched_tokens": 256,
    "long_prefill_token_threshold": 40,
    # By default the drafter's windowed layers limit a cache hit to the end of an earlier prompt.
    "prefix_cache_retention_interval": None,
    "kv_cache_memory_bytes": 2**25,
}


def prompt(length):
    return random.Random(length).choices(range(360), k=length)


@dataclass
class Outcome:
    tokens: dict = field(default_factory=dict)  # all by request name
    logprobs: dict = field(default_factory=dict)
    num_cached: dict = field(default_factory=dict)
    steps: dict = field(default_factory=dict)  # the trace, up to the step that ended the request
    ranks: list = field(default_factory=list)  # each rank's `Probe.report`
    error_after_kill: str | None = None


class Client:
    def __init__(self, engine):
        self.engine, self.outcome = engine, Outcome()
        self.num_replicas = engine.vllm_config.parallel_config.data_parallel_size

    def stream(self, name, tokens, max_tokens, replica=0, image=None, **sampling):
        from vllm import SamplingParams

        request = {"prompt_token_ids": tokens}
        if image is not None:
            chunk = {"type": "image", "image": image, "uuid": None}
            request["multi_modal_data"] = {"vision_chunk": chunk}
        sampling = {"temperature": 0, "logprobs": 0, "ignore_eos": True} | sampling
        params = SamplingParams(max_tokens=max_tokens, **sampling)
        replica %= self.num_replicas
        return self.engine.generate(request, params, name, data_parallel_rank=replica)

    async def ask(self, name, *args, **kwargs):
        *_, output = [output async for output in self.stream(name, *args, **kwargs)]
        answer = output.outputs[0]
        self.outcome.tokens[name] = tokens = list(answer.token_ids)
        pairs = zip(answer.logprobs, tokens, strict=True)
        self.outcome.logprobs[name] = [entries[token].logprob for entries, token in pairs]
        self.outcome.num_cached[name] = output.num_cached_tokens
        return tokens

    async def on_every_rank(self, method, *args):
        # The engine's own `collective_rpc` answers for the first replica only.
        call = self.engine.engine_core.call_utility_all_async
        replicas = await call("collective_rpc", method, None, args, None)
        return [answer for ranks in replicas for answer in ranks]

    async def note_steps(self):
        emitted = dict.fromkeys(self.outcome.tokens, 0)
        for steps in await self.on_every_rank("ddtree_trace", False):
            for step in steps:
                name = step["request_id"].partition("-")[0]
                if emitted[name] < len(self.outcome.tokens[name]):
                    emitted[name] += len(step["emitted"])
                    self.outcome.steps.setdefault(name, []).append(step)

    async def kill(self, pid):
        """Kill one of our ranks in the middle of an answer, and note how the answer ends."""
        try:
            async with asyncio.timeout(90):
                async for _ in self.stream("doomed", prompt(5), 400):
                    if pid is not None:
                        pid = os.kill(pid, signal.SIGKILL)
        except Exception as error:
            self.outcome.error_after_kill = type(error).__name__


async def brief(client):
    await client.ask("first", prompt(21), 12)


async def whole(client):
    from PIL import Image

    await brief(client)  # alone, so that the drafter's first input is this prompt's taps
    image = Image.linear_gradient("L").resize((56, 84)).convert("RGB")
    with_image = [*prompt(6), TOKEN_IDS["<|media_pad|>"], *prompt(7)]
    await asyncio.gather(
        client.ask("greedy", prompt(9), 32),
        client.ask("chunked", prompt(107), 20, replica=1),
        client.ask("seeded", prompt(30), 28, temperature=0.8, seed=1),
        client.ask("nucleus", prompt(47), 20, replica=1, temperature=1.0, top_p=0.8, seed=2),
        client.ask("image", with_image, 12, image=image),  # it waits for a free slot
    )
    # Each turn starts as the last one ends, on pages which that one's last steps have just filled.
    history = prompt(4)
    for turn in range(NUM_TURNS):
        length = PAGE + 1 - len(history) % PAGE
        history = history + await client.ask(f"turn{turn}", history, length, replica=1) + prompt(3)


def run(kimi, workload=whole, trees=True, kill=None, kernels="auto", **layout):
    """Run `workload` on a new engine, then kill rank `kill`. Call it in a child process."""
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    # torch's rendezvous would ask DNS for the name of a loopback address; glibc now sends nothing.
    os.environ.update(RES_OPTIONS="attempts:0", GLOO_SOCKET_IFNAME="lo")
    arguments = ENGINE | layout
    if trees:
        options = {"budget_policy": "fixed", "context_lookup": False, "kernels": kernels}
        arguments["worker_extension_cls"] = "tests.distributed.probe.Probe"
        arguments["speculative_config"] = {
            "method": "ddtree",
            "model": str(kimi.drafter),
            "num_speculative_tokens": BUDGET,
            "speculator_options": options,
        }

    async def main():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(str(kimi.target), **arguments))
        client = Client(engine)
        try:
            if trees:
                await client.on_every_rank("watch")
                await client.on_every_rank("ddtree_trace", True)
            await asyncio.wait_for(workload(client), 600)
            if trees:
                await client.note_steps()
                client.outcome.ranks = await client.on_every_rank("report")
            if kill is not None:
                await client.kill(client.outcome.ranks[kill]["pid"])
        finally:
            engine.shutdown()
        return client.outcome

    uses_ray = layout.get("distributed_executor_backend") == "ray"
    with ray_cluster(num_ranks=2) if uses_ray else nullcontext():
        return asyncio.run(main())
