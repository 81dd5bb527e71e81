"""Whole engines on the host platform, against transformers."""

import os
import subprocess
import sys

import pytest
import torch

from tests.engines import Engine, EngineError, runner_of
from vllm_ddtree import plugin
from vllm_ddtree._harness.miniatures import qwen
from vllm_ddtree.host import process

on_host = pytest.mark.skipif(torch.cuda.is_available(), reason="engines run on the GPU here")
SMALL = {"max_model_len": 128, "kv_cache_memory_bytes": 2**22}
PROMPTS = qwen.prompts([30, 3, 17])


def assert_logprobs_match(engine, oracle, prompts=PROMPTS, max_tokens=8):
    answers = engine.generate(prompts, max_tokens=max_tokens, logprobs=0, ignore_eos=True)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = oracle(torch.tensor([prompt + answer.tokens[:-1]])).logits[0, len(prompt) - 1 :]
        values, tokens = logits.log_softmax(-1).max(-1)
        assert answer.tokens == tokens.tolist()
        steps = zip(answer.output.outputs[0].logprobs, answer.tokens, strict=True)
        found = torch.tensor([step[token].logprob for step, token in steps])
        torch.testing.assert_close(found, values, atol=1e-4, rtol=0)


def describe(llm):
    from vllm_ddtree.host.backend import host_backend

    modules = list(runner_of(llm).get_model().modules())
    fused = [getattr(module.forward, "__self__", None) for module in modules]
    return {
        "backend": host_backend(),
        "fused": sum(type(owner).__name__ == "FusedBlock" for owner in fused),
        "attention": {type(m.impl).__name__ for m in modules if hasattr(m, "impl")},
        "threads": torch.get_num_threads(),
        "blocks": llm.llm_engine.vllm_config.cache_config.num_gpu_blocks,
    }


def accepted(llm):
    name = "vllm:spec_decode_num_accepted_tokens"
    return sum(metric.value for metric in llm.get_metrics() if metric.name == name)


@on_host
@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "model_impl", "backend", "num_fused"),
    [
        ("c++", "vllm", "cpp", 3),
        ("c++", "transformers", "cpp", 0),
        ("no-such-compiler", "vllm", "torch", 0),
    ],
)
def test_dflash_on_qwen3_fused_or_not(compiler, model_impl, backend, num_fused):
    # vLLM's own Qwen3 ignores a window that only some layers have.
    pair = qwen.miniature(window=8) if model_impl == "transformers" else qwen.miniature()
    dflash = {"method": "dflash", "model": str(pair.drafter), "num_speculative_tokens": 3}
    env = {"CXX": compiler, "OMP_NUM_THREADS": "1"}
    with Engine(
        pair.target, dflash, env=env, block_size=7, model_impl=model_impl, **SMALL
    ) as engine:
        assert_logprobs_match(engine, pair.oracle())
        assert engine.call(accepted) > 0
        narrowed = engine.generate(PROMPTS[:1], temperature=1, top_k=1, top_p=0.5, max_tokens=3)
        assert narrowed[0].tokens == engine.generate(PROMPTS[:1], max_tokens=3)[0].tokens
        found = engine.call(describe)
    assert (found["backend"], found["fused"], found["threads"]) == (backend, num_fused, 1)


@on_host
@pytest.mark.slow
def test_llama_with_biases_and_weights_that_are_then_reloaded(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        **{"vocab_size": 400, "hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2},
        **{"num_attention_heads": 6, "num_key_value_heads": 2, "tie_word_embeddings": True},
        **{"attention_bias": True, "mlp_bias": True},
    )
    torch.manual_seed(0)
    models = [LlamaForCausalLM(config).eval().requires_grad_(False) for _ in range(2)]
    for index, model in enumerate(models):
        for parameter in model.parameters():
            parameter.normal_(std=0.3)
        model.save_pretrained(tmp_path / str(index))

    def reload(llm):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "1")})
        llm.reset_prefix_cache()

    options = {"tokenizer": str(qwen.miniature().target), "kv_cache_memory_bytes": None}
    with Engine(tmp_path / "0", num_gpu_blocks_override=40, **SMALL | options) as engine:
        assert_logprobs_match(engine, models[0])
        engine.call(reload)
        assert_logprobs_match(engine, models[1])
        found = engine.call(describe)
    assert (found["fused"], found["blocks"]) == (2, 40)


@on_host
@pytest.mark.slow
def test_vllms_triton_attention_can_be_named():
    pair = qwen.miniature()
    with Engine(pair.target, attention_backend="TRITON_ATTN", **SMALL) as engine:
        assert_logprobs_match(engine, pair.oracle(), PROMPTS[1:2], max_tokens=2)
        assert engine.call(describe)["attention"] == {"TritonAttentionImpl"}


@on_host
@pytest.mark.slow
def test_a_gpus_attention_is_refused():
    with pytest.raises(EngineError, match="cannot run the attention back end FLASH_ATTN"):
        Engine(qwen.miniature().target, attention_backend="FLASH_ATTN", **SMALL)


def test_the_platform_is_opt_in_and_a_misspelling_is_refused(monkeypatch):
    monkeypatch.delenv(plugin.PLATFORM_VARIABLE, raising=False)
    assert plugin.host_platform() is None
    monkeypatch.setenv(plugin.PLATFORM_VARIABLE, "cup")
    with pytest.raises(ValueError, match="is 'cup'; set it to 'cpu'"):
        plugin.host_platform()


@pytest.mark.slow
def test_ranks_share_the_cores_unless_the_user_names_a_count(monkeypatch):
    from vllm.utils import torch_utils

    monkeypatch.setattr(torch_utils, "available_cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert process.num_threads(2) == 3
    monkeypatch.setenv(torch_utils.OMP_NUM_THREADS_SET_BY_VLLM, "1")
    assert [process.num_threads(ranks) for ranks in (1, 2, 16)] == [8, 4, 1]


LATE_START = """
import os, signal, torch, triton, triton.language as tl
from vllm_ddtree.host import process

process.interpret_triton()
process.make_fork_safe()

@triton.jit
def total(x):
    values = tl.load(x + tl.arange(0, 4))
    tl.store(x, tl.sum(values) + values.max())

x = torch.arange(4.0)
total[(1,)](x)
assert x[0] == 9

torch.set_num_threads(2)
torch.ones(1 << 20).exp()
if os.fork() == 0:
    signal.alarm(20)
    torch.ones(1 << 20).exp()
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.slow
def test_it_starts_in_a_process_that_has_used_triton_and_threads(tmp_path):
    (tmp_path / "late.py").write_text(LATE_START)
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, tmp_path / "late.py"], env=env, check=True)
