"""Real engines for tests, each in its own process, forked from one that has imported vLLM."""

import json
import multiprocessing
import os
import traceback
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from pathlib import Path

import cloudpickle

import vllm_ddtree

DEMO_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_DRAFTER = str(Path(vllm_ddtree.__file__).parent / "demo_drafter")
GOLDEN = json.loads((Path(__file__).parent / "data" / "golden_smollm2.json").read_text())["cases"]
DEFAULTS = {
    "dtype": "float32",
    "max_model_len": 512,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 2**28,
    "disable_log_stats": False,
}


def ddtree(drafter, budget=15, **options):
    """A speculative config. Unless told otherwise, the paper's algorithm."""
    options = {"budget_policy": "fixed", "context_lookup": False} | options
    return {
        "method": "ddtree",
        "model": str(drafter),
        "num_speculative_tokens": budget,
        "speculator_options": options,
    }


class EngineError(Exception):
    """Raised in an engine's process. The message holds the traceback."""


@dataclass
class Answer:
    tokens: list
    text: str
    finish_reason: str
    output: object  # vLLM's RequestOutput
    steps: list = field(default_factory=list)  # the TracedSteps, as dicts, that verified a tree

    @property
    def lengths(self):
        """Tokens a verify step, the bonus included."""
        return [len(step["emitted"]) for step in self.steps]

    def lengths_within(self, num_tokens):
        """Without the steps that began after the answer's end."""
        emitted = accumulate(self.lengths, initial=1)
        return [n for n, before in zip(self.lengths, emitted, strict=False) if before < num_tokens]

    @property
    def num_accepted(self):
        return sum(len(step["path"]) for step in self.steps)

    @property
    def num_off_spine(self):
        return sum(step["origins"][node - 1] != 0 for step in self.steps for node in step["path"])


def assert_same(answers, expected):
    assert [(a.tokens, a.finish_reason) for a in answers] == [
        (e.tokens, e.finish_reason) for e in expected
    ]


def assert_side_branches_accepted(answers):
    off_spine = sum(answer.num_off_spine for answer in answers)
    assert 0 < off_spine < sum(answer.num_accepted for answer in answers)


def is_ddtree(llm):
    spec = llm.llm_engine.vllm_config.speculative_config
    return spec is not None and spec.custom_method == "ddtree"


def runner_of(llm):
    """The model runner of an engine with one rank."""
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner


def take_steps(llm):
    """The verify steps since the last call, by the request's id as the caller gave it."""
    steps = {}
    if is_ddtree(llm):
        for step in max(llm.collective_rpc("ddtree_trace", args=(True,)), key=len):
            if step["tokens"]:
                steps.setdefault(step["request_id"].rsplit("-", 1)[0], []).append(step)
    return steps


def to_answers(outputs, steps):
    answers = []
    for output in outputs:
        for sample in output.outputs:
            name = output.request_id
            name = name if len(output.outputs) == 1 else f"{sample.index}_{name}"
            tokens, reason = list(sample.token_ids), sample.finish_reason
            answers.append(Answer(tokens, sample.text, reason, output, steps.get(name, [])))
    return answers


def generate(llm, prompts, params):
    """For use inside an engine's process. `params` is a dict of sampling parameters, or a list."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
    each = params if isinstance(params, list) else [params] * len(prompts)
    each = [SamplingParams(**{"temperature": 0, "max_tokens": 32} | one) for one in each]
    take_steps(llm)
    outputs = llm.generate(prompts, each, use_tqdm=False)
    return to_answers(outputs, take_steps(llm))


@cache
def warm_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.warm_imports"])
    return context


def _serve(pipe, environment, payload):
    os.environ.clear()
    os.environ.update(environment)
    llm = None
    while payload is not None:
        try:
            function, args = cloudpickle.loads(payload)
            if llm is None:
                llm, result = function(*args), None
            else:
                result = function(llm, *args)
            pipe.send_bytes(cloudpickle.dumps((True, result)))
        except BaseException:
            pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))
        payload = pipe.recv_bytes() or None
    if llm is not None:
        llm.llm_engine.engine_core.shutdown()


def _start(arguments, before):
    from vllm import LLM

    if before is not None:
        before()
    return LLM(**arguments)


class Engine:
    """An `LLM` in another process. `before` runs there first, and `env` is added to its own."""

    def __init__(self, model, speculative_config=None, *, env=None, before=None, **arguments):
        arguments = (
            DEFAULTS | {"model": str(model), "speculative_config": speculative_config} | arguments
        )
        environment = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(env or {})}
        self._pipe, theirs = multiprocessing.Pipe()
        payload = cloudpickle.dumps((_start, (arguments, before)))
        self._process = warm_context().Process(target=_serve, args=(theirs, environment, payload))
        self._process.start()
        theirs.close()
        try:
            self._reply()
        except BaseException:
            self.close()
            raise

    def call(self, function, *args):
        """`function(llm, *args)`, run in the engine's process."""
        self._pipe.send_bytes(cloudpickle.dumps((function, args)))
        return self._reply()

    def generate(self, prompts, params=None, **more):
        """Greedy and 32 tokens unless told otherwise. A prompt is text or a list of token ids."""
        return self.call(generate, prompts, more if params is None else params)

    def _reply(self):
        succeeded, result = cloudpickle.loads(self._pipe.recv_bytes())
        if not succeeded:
            raise EngineError(result)
        return result

    def close(self):
        if self._process.is_alive():
            self._pipe.send_bytes(b"")
        self._process.join(30)
        self._process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
