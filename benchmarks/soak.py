"""A real server under mixed traffic, with disconnects and invalid requests among it.

    python -m benchmarks.soak [--requests 2000] [--clients 32] [--target T --drafter D]

Runs in float32 on loopback, on the miniature pair unless another is named. Every answer must equal
a plain server's. Then `vllm bench serve` runs against the same server. Exits with 1 on any fault.
"""

import argparse
import asyncio
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from vllm_ddtree._harness.miniatures import qwen
from vllm_ddtree._harness.server import ChildServer
from vllm_ddtree._harness.settings import set_environment

MAX_MODEL_LEN = 384
# Each request is repeated about this often, which gives prefix-cache hits.
REPEATS = 5
# Memory is measured from this share of the requests on, and may grow by this share.
WARM_UP, MAX_GROWTH = 0.25, 0.01
WORDS = ["the", "tea", "east", "tree", "seat", "ten", "state", "eat", "test", "at"]
SCHEMA = {"type": "array", "items": {"enum": WORDS}, "minItems": 6, "maxItems": 9}
FEATURES = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.0, "n": 2},
    {"frequency_penalty": 0.3},
    {"stop": ["te t"]},
    {"extra_body": {"min_tokens": 4, "bad_words": ["tt"]}},
    {"extra_body": {"structured_outputs": {"json": SCHEMA}}},
]
INVALID = [
    {"max_tokens": -1},
    {"temperature": -2},
    {"model": "no-such-model"},
    {"prompt": "e t " * MAX_MODEL_LEN * 2},
    {"prompt": [10**9]},
    {"prompt": ""},
    {"logit_bias": {str(10**9): 1}},
    {"extra_body": {"structured_outputs": {"regex": "(unclosed"}}},
]


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)  # after each twentieth of the requests


def make_requests(count: int, model: str, generator: random.Random) -> list[dict]:
    def words(most: int) -> str:
        return " ".join(generator.choices(WORDS, k=generator.randint(1, most)))

    openings = [words(30) for _ in range(4)]
    requests = []
    for seed in range(count):
        text = f"{generator.choice(openings)} {words(20)}"
        chat = {"messages": [{"role": "user", "content": text}]}
        request = {"model": model, "temperature": 0, "seed": seed}
        request |= {"max_tokens": generator.randint(4, 64)} | generator.choice(FEATURES)
        requests.append(request | generator.choice([chat, {"prompt": text}]))
    return requests


async def ask(client: openai.AsyncOpenAI, request: dict, stream=False, num_chunks=None) -> dict:
    """Token ids and the finish reason, by choice. Hangs up after `num_chunks`, if given."""
    api = client.chat.completions if "messages" in request else client.completions
    extra = request.get("extra_body", {}) | {"return_token_ids": True}
    reply = await api.create(**request | {"extra_body": extra, "stream": stream})
    chunks = [] if stream else [reply]
    if stream:
        async with reply:
            async for chunk in reply:
                chunks.append(chunk)
                if len(chunks) == num_chunks:
                    break
    answer: dict = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        tokens, _ = answer.get(choice.index, ([], None))
        tokens += getattr(choice, "token_ids", None) or []
        answer[choice.index] = tokens, choice.finish_reason
    return answer


async def in_parallel(server: ChildServer, num_clients: int, items: list, work) -> None:
    """`work(client, item)` for every item, on clients with a connection each."""
    queue = iter(items)

    async def serve_queue() -> None:
        http = httpx.AsyncClient(trust_env=False, verify=False)  # no TLS, so load no certificates
        settings = {"api_key": "none", "max_retries": 0, "timeout": 300, "http_client": http}
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", **settings) as client:
            for item in queue:
                await work(client, item)

    await asyncio.gather(*(serve_queue() for _ in range(num_clients)))


async def try_one(client, kind: str, request: dict, expected: dict, luck: float) -> str | None:
    """What went wrong, if anything."""
    if kind == "invalid":
        wrong = INVALID[int(luck * len(INVALID))]
        try:
            await ask(client, {"model": request["model"], "prompt": "tea"} | wrong)
        except openai.APIStatusError as error:
            return None if error.status_code < 500 else f"{wrong} got {error.status_code}"
        return f"{wrong} was served"
    if kind == "gave up":
        try:
            answer = await asyncio.wait_for(ask(client, request), 0.2 * luck)
        except TimeoutError:
            return None
    else:
        num_chunks = 1 + int(4 * luck) if kind == "hung up" else None
        answer = await ask(client, request, kind != "whole", num_chunks)
    if kind == "hung up":
        is_right = all(t == expected[i][0][: len(t)] for i, (t, _) in answer.items())
    else:
        is_right = answer == expected
    return None if is_right else f"wrong tokens for {request}: {answer}, not {expected}"


def resident_bytes(server: ChildServer) -> int:
    front = psutil.Process(server.pid)
    return sum(process.memory_info().rss for process in (front, *front.children(recursive=True)))


async def soak(
    server: ChildServer, cases: list[tuple[dict, dict]], args: argparse.Namespace
) -> Tally:
    generator, tally = random.Random(args.seed), Tally()
    shares = {"whole": 40, "streamed": 40, "hung up": 8, "gave up": 4, "invalid": 8}
    kinds = generator.choices(list(shares), list(shares.values()), k=args.requests)
    items = [(kind, *generator.choice(cases), generator.random()) for kind in kinds]

    async def work(client: openai.AsyncOpenAI, item: tuple) -> None:
        try:
            fault = await try_one(client, *item)
        except (openai.APIError, httpx.HTTPError) as error:
            fault = f"{type(error).__name__} for {item[1]}: {error}"
        tally.faults += [fault] if fault else []
        tally.counts[item[0]] += 1
        if tally.counts.total() % (args.requests // 20) == 0:
            tally.memory.append(resident_bytes(server))

    try:
        await asyncio.wait_for(in_parallel(server, args.clients, items, work), args.seconds)
    except TimeoutError:
        done = tally.counts.total()
        tally.faults.append(f"only {done} requests ended within --seconds={args.seconds}")
    return tally


def metrics_when_idle(server: ChildServer) -> Counter:
    for _ in range(100):
        values: Counter = Counter()
        for family in text_string_to_metric_families(server.get("/metrics")):
            for sample in family.samples:
                values[sample.name.removeprefix("vllm:")] += sample.value
        if not values["num_requests_running"] + values["kv_cache_usage_perc"]:
            break
        time.sleep(0.2)
    return values


def judge(server: ChildServer, tally: Tally) -> list[str]:
    faults, metrics = list(tally.faults), metrics_when_idle(server)
    print(f"{tally.counts.total()} requests: {dict(tally.counts)}")
    steps, accepted = (metrics[f"spec_decode_num_{n}_total"] for n in ("drafts", "accepted_tokens"))
    print(
        f"{steps:.0f} trees, {1 + accepted / max(steps, 1):.2f} tokens each; "
        f"{metrics['num_preemptions_total']:.0f} preemptions; "
        f"{metrics['prefix_cache_hits_total']:.0f} tokens from the prefix cache"
    )
    if failed := re.findall(r'HTTP/1.1" 5\d\d', server.log):  # also to clients that had left
        faults.append(f"the server's log has {len(failed)} replies of 5xx")
    if not accepted:
        faults.append("no draft was accepted")
    if metrics["num_requests_running"] or metrics["kv_cache_usage_perc"]:
        faults.append("the idle server still holds requests or pages")
    if warm := tally.memory[int(WARM_UP * len(tally.memory)) :]:
        first, last = statistics.median(warm[:3]), statistics.median(warm[-3:])
        print(f"memory after warm-up: {first / 2**20:.0f} MiB, then {last / 2**20:.0f} MiB")
        if last > first * (1 + MAX_GROWTH):
            faults.append(f"memory grew by {last / first - 1:.1%}")
    return faults


def bench_serve(server: ChildServer, num_clients: int) -> list[str]:
    num_prompts = 2 * num_clients
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        command = [str(Path(sys.executable).with_name("vllm")), "bench", "serve"]
        command += ["--base-url", server.url, "--model", server.model, "--dataset-name", "random"]
        command += ["--random-input-len", "64", "--random-output-len", "32", "--disable-tqdm"]
        command += ["--num-prompts", str(num_prompts), "--max-concurrency", str(num_clients)]
        command += ["--save-result", "--result-filename", str(result)]
        environment = os.environ | {"no_proxy": "127.0.0.1"}
        ran = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
        if not result.exists():
            return [f"vllm bench serve failed: {ran.stderr[-2000:]}"]
        report = json.loads(result.read_text())
    acceptance = report.get("spec_decode_acceptance_length")
    print(f"vllm bench serve: {report['completed']} of {num_prompts}, acceptance {acceptance}")
    return [] if report["completed"] == num_prompts else ["vllm bench serve lost requests"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target")
    parser.add_argument("--drafter")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=int, default=900, help="taking longer counts as a hang")
    parser.add_argument("--pages", type=int, default=48, help="few enough to force preemption")
    parser.add_argument("--budget-policy", choices=["adaptive", "fixed"], default="adaptive")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if bool(args.target) != bool(args.drafter):
        parser.error("give both --target and --drafter, or neither for the miniature")
    if args.requests < 100 or args.clients < 1:
        parser.error("memory needs at least 100 --requests to be judged, from 1 or more --clients")
    set_environment()
    target = args.target or str(qwen.miniature().target)
    spec = {"method": "ddtree", "model": args.drafter or str(qwen.miniature().drafter)}
    spec["speculator_options"] = {"budget_policy": args.budget_policy}
    flags = {"max_model_len": MAX_MODEL_LEN, "max_num_seqs": args.clients}
    flags |= {"kv_cache_memory_bytes": None, "num_gpu_blocks_override": args.pages}

    cases = []

    async def note_answer(client: openai.AsyncOpenAI, request: dict) -> None:
        cases.append((request, await ask(client, request)))

    requests = make_requests(args.requests // REPEATS, target, random.Random(args.seed))
    with ChildServer(target, **flags) as plain:
        asyncio.run(in_parallel(plain, args.clients, requests, note_answer))
    cases.sort(key=lambda case: case[0]["seed"])
    with ChildServer(target, spec, **flags) as server:
        start = time.monotonic()
        tally = asyncio.run(soak(server, cases, args))
        print(f"soaked for {time.monotonic() - start:.0f} s")
        faults = judge(server, tally) + bench_serve(server, args.clients)
    print(*faults[:20], f"{len(faults)} faults", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
