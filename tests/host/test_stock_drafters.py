"""vLLM's own speculative methods on the host platform, with a miniature of each drafter family."""

import hashlib

import pytest
import torch
from safetensors.torch import load_file

from tests.engines import Engine, assert_same, generate, runner_of
from tests.families.drafters import DRAFTERS
from vllm_ddtree._harness.miniatures import kimi, qwen

pytestmark = pytest.mark.slow

COMMON = ("dflash2", "dspark", "dspark-plain", "eagle3", "draft-model", "mtp", "kimi-dspark")
FAMILIES = [
    pytest.param(name, marks=() if name in COMMON else pytest.mark.extended) for name in DRAFTERS
]
PROMPTS = qwen.prompts([1, 5, 19, 40])


@pytest.fixture(scope="module")
def plain():
    """Plain decoding's answers for a pair. Many families have the same target."""
    answers = {}

    def answer(pair):
        key = hashlib.sha256((pair.target / "model.safetensors").read_bytes()).digest()
        if key not in answers:
            with Engine(pair.target, **pair.engine_args) as engine:
                answers[key] = engine.generate(PROMPTS)
        return answers[key]

    return answer


def acceptance(llm):
    """The number of drafts, and how many were accepted as far as each position."""
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    by_position = metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values
    return metrics["vllm:spec_decode_num_drafts"].value, by_position


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stock_chain_gives_the_plain_tokens_and_is_sometimes_right(family, plain, tmp_path):
    pair = DRAFTERS[family](tmp_path)
    expected = plain(pair)
    with Engine(pair.target, pair.stock, **pair.engine_args) as engine:
        assert_same(engine.generate(PROMPTS), expected)
        num_drafts, (first, second, *_) = engine.call(acceptance)
    assert 0 < second < first < num_drafts


def first_attention(llm, prompt):
    """In the drafter's first layer, after the prompt: the context, the block and the result."""
    drafter, seen = runner_of(llm).speculator.model, []
    store = drafter.precompute_and_store_context_kv

    def record_context(states, *more):
        seen.append(states.clone())
        store(states, *more)

    drafter.precompute_and_store_context_kv = record_context
    drafter.model.layers[0].self_attn.register_forward_hook(
        lambda _, args, kwargs, out: seen.extend((kwargs["hidden_states"].clone(), out.clone())),
        with_kwargs=True,
    )
    generate(llm, [prompt], {"max_tokens": 2})
    return seen[:3]


@pytest.mark.skipif(torch.cuda.is_available(), reason="engines run on the GPU here")
def test_a_latent_block_sees_all_of_itself_as_in_transformers(tmp_path):
    """Wrong attention in a drafter changes no token, so it is held to an oracle."""
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    pair = DRAFTERS["kimi-dspark"](tmp_path)
    with Engine(pair.target, pair.stock, **pair.engine_args) as engine:
        context, block, found = engine.call(first_attention, PROMPTS[-1])

    settings = kimi.target_config(kimi.MINIATURE, int4=False)["text_config"]
    del settings["model_type"], settings["dtype"]
    config = deepseek.DeepseekV3Config(**settings, attn_implementation="eager")
    oracle, prefix = deepseek.DeepseekV3Attention(config, 0), "layers.0.self_attn."
    tensors = load_file(pair.drafter / "model.safetensors").items()
    oracle.load_state_dict({n.removeprefix(prefix): t for n, t in tensors if prefix in n})
    for norm in (oracle.q_a_layernorm, oracle.kv_a_layernorm):
        norm.variance_epsilon = config.rms_norm_eps
    rows = torch.cat((context, block))[None]
    rotation = deepseek.DeepseekV3RotaryEmbedding(config)(rows, torch.arange(rows.shape[1])[None])
    expected = oracle(rows, rotation, attention_mask=None)[0][0, len(context) :]
    torch.testing.assert_close(found, expected)
