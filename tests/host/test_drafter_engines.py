"""In real engines of each family of drafters, the host's fast paths against vLLM's own code.

A wrong drafter changes no token, so each call is compared as it happens.
"""

import json
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engines import Engine, generate, runner_of
from tests.families.drafters import DRAFTERS, blocks
from tests.host.test_kernels import compare_launches
from vllm_ddtree._harness.miniatures import qwen

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="engines run on the GPU here"),
]

SIZES = {"max_model_len": 64, "max_num_seqs": 3, "max_num_batched_tokens": 40}
PROMPTS = qwen.prompts([9, 45, 1])  # the second takes two chunks
PARAMS = [{"max_tokens": 6}, {"max_tokens": 3}, {"max_tokens": 6, "temperature": 0.8, "seed": 1}]


def deep_qwen3_eagle3(folder):
    """With Qwen3's norms, a normed residual and a second layer."""
    pair = DRAFTERS["eagle3"](folder)
    config_path, tensors_path = pair.drafter / "config.json", pair.drafter / "model.safetensors"
    config, tensors = json.loads(config_path.read_text()), load_file(tensors_path)
    config |= {"model_type": "qwen3", "architectures": ["Eagle3Qwen3ForCausalLM"]}
    config |= {"num_hidden_layers": 2, "norm_before_residual": True}
    for name in ("q_norm", "k_norm"):
        tensors[f"midlayer.self_attn.{name}.weight"] = torch.linspace(0.5, 2, config["head_dim"])
    for name in [name for name in tensors if name.startswith("midlayer")]:
        narrows = name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
        second = tensors[name][:, : config["hidden_size"]] if narrows else tensors[name]
        tensors[name.replace("midlayer", "layers.1")] = second.flip(0).contiguous()
    config_path.write_text(json.dumps(config))
    save_file(tensors, tensors_path)
    return pair


def fine_dflash2(folder):
    """With more taps, and groups narrower than a vector."""
    with mock.patch.dict(blocks.CONV, conv_kernel_size=3, conv_group_size=2):
        return DRAFTERS["dflash2"](folder)


FAMILIES = DRAFTERS | {"deep-qwen3-eagle3": deep_qwen3_eagle3, "fine-dflash2": fine_dflash2}


def compare_drafter(llm):
    """Returns the fused parts and the stand-ins that ran, and the kernels that were interpreted."""
    from triton.runtime.interpreter import GridExecutor

    calls, interpreted, interpret = set(), set(), GridExecutor.__call__

    def forward_both(block, fused, *inputs, **named):
        found = fused(*inputs, **named)
        torch.testing.assert_close(found, type(block).forward(block, *inputs, **named))
        calls.add("blocks")
        return found

    def store_both(decoder, fused, *inputs):
        caches = [layer.self_attn.attn.kv_cache for layer in decoder.layers]
        before = [cache.clone() for cache in caches]
        type(decoder).precompute_and_store_context_kv(decoder, *inputs)
        expected = [cache.clone() for cache in caches]
        for cache, saved in zip(caches, before, strict=True):
            cache.copy_(saved)
        fused(*inputs)
        torch.testing.assert_close(caches, expected)
        calls.add("context")

    def record(executor, *args, **options):
        interpreted.add(executor.fn.__name__)
        return interpret(executor, *args, **options)

    decoder = runner_of(llm).speculator.model.model
    if fused := vars(decoder).get("precompute_and_store_context_kv"):
        decoder.precompute_and_store_context_kv = partial(store_both, decoder, fused)
    for block in decoder.modules():
        if fused := vars(block).get("forward"):
            block.forward = partial(forward_both, block, fused)
    GridExecutor.__call__ = record
    generate(llm, PROMPTS, PARAMS)
    GridExecutor.__call__ = interpret
    llm.reset_prefix_cache()
    changes, _ = compare_launches(llm, PROMPTS, PARAMS)
    return calls, set(changes), interpreted


BLOCKS, BOTH = {"blocks"}, {"blocks", "context"}
EAGLE = "target_dependent_ar.speculator._update_draft_inputs_kernel"
WALK = "dflash2.speculator._selector_walk_kernel"


def extended(*case):
    return pytest.param(*case, marks=pytest.mark.extended)


@pytest.mark.parametrize(
    ("family", "sampled", "fused", "kernel"),
    [
        ("eagle3", True, BLOCKS, EAGLE),
        ("dflash2", True, BOTH, "_cache_draft_logits_kernel"),
        extended("deep-qwen3-eagle3", False, BLOCKS, EAGLE),
        extended("fine-dflash2", False, BOTH, WALK),
        extended("eagle", False, BLOCKS, EAGLE),
        extended("draft-model", True, BLOCKS, "standalone_ar.speculator._prepare_prefill"),
        extended("mtp", False, set(), EAGLE),
        extended("mtp-multi", True, set(), "_cache_inputs_kernel"),
        extended("qwen35-mtp", False, set(), EAGLE),
        extended("kimi-eagle3", False, set(), EAGLE),
        extended("dspark", True, BOTH, "_prepare_dflash_inputs_kernel"),
        extended("dspark-d2t", True, BOTH, "_prepare_dflash_inputs_kernel"),
        extended("dspine", False, BOTH, WALK),
        extended("lilicorr", False, BOTH, WALK),
        extended("xpress", False, BOTH, "_prepare_dflash_inputs_kernel"),
    ],
)
def test_a_drafter_computes_what_vllms_does_and_never_in_the_interpreter(
    family, sampled, fused, kernel, tmp_path
):
    pair = FAMILIES[family](tmp_path)
    stock = pair.stock | {"draft_sample_method": "probabilistic" if sampled else "greedy"}
    sizes = SIZES | {"kv_cache_memory_bytes": 2**22} | pair.engine_args
    with Engine(pair.target, stock, **sizes) as engine:
        calls, launches, interpreted = engine.call(compare_drafter)
    assert calls == fused
    assert any(kernel in name for name in launches)
    assert not interpreted
