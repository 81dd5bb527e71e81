"""Which model vLLM builds for the checkpoint, and what a damaged checkpoint does to it."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from vllm_ddtree._harness.child import in_child
from vllm_ddtree._harness.miniatures.kimi import miniature

pytestmark = pytest.mark.slow

LAYER = "language_model.model.layers.2"
EXPERT = f"{LAYER}.mlp.experts.5"


def doubled(tensor):
    return torch.cat((tensor, tensor))


# Name: what becomes of the tensor. vLLM alone would load most of these without a word.
DAMAGE = {
    f"{EXPERT}.up_proj.weight_packed": None,
    f"{EXPERT}.down_proj.weight_scale": None,
    f"{LAYER}.self_attn.kv_a_proj_with_mqa.weight": None,  # half of a fused parameter
    f"{LAYER}.mlp.gate.e_score_correction_bias": None,
    "language_model.lm_head.weight": None,
    "vision_tower.encoder.blocks.0.wo.weight": None,
    f"{LAYER}.self_attn.o_proj.bias": lambda _: torch.ones(64),
    f"{LAYER}.mlp.experts.8.up_proj.weight_scale": lambda _: torch.ones(64, 2),
    "language_model.model.layers.6.input_layernorm.weight": lambda _: torch.ones(64),
    "audio_tower.weight": lambda _: torch.ones(1),
    f"{LAYER}.self_attn.q_b_proj.weight": doubled,
    f"{EXPERT}.gate_proj.weight_packed": lambda tensor: tensor[:32],
    f"{EXPERT}.down_proj.weight_packed": lambda tensor: tensor.float(),
    "language_model.model.embed_tokens.weight": lambda tensor: tensor[:-1],
    "mm_projector.proj.2.weight": doubled,
}
DRAFTER_DAMAGE = {
    "layers.1.self_attn.k_proj.weight": None,
    "fc.weight": None,
    "layers.0.mlp.up_proj.weight": doubled,
}


def damaged(tensors, name, change):
    tensors = dict(tensors)
    original = tensors.pop(name, None)
    return tensors if change is None else tensors | {name: change(original)}


def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def observe(kimi, folder):
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm_ddtree.model_executor.drafter import check_drafter

    from tests.model_executor.building import configure, pose_as, start_rank

    start_rank()
    tensors = kimi.tensors()
    seen = {"classes": {}}
    for method in (None, "dflash", "ddtree"):
        model = initialize_model(configure(kimi, method, dtype="float32"))
        seen["classes"][method] = type(model.language_model), type(model.language_model.model)
        seen[method] = {
            name: error_of(model.load_weights, damaged(tensors, name, change).items())
            for name, change in DAMAGE.items()
        }
    table = {f"{LAYER}.self_attn.rotary_emb.inv_freq": torch.ones(32)}
    seen["intact"] = error_of(model.load_weights, (tensors | table).items())
    model.process_weights_after_loading()
    update = {name: tensor for name, tensor in tensors.items() if "lm_head" in name}
    seen["update"] = error_of(model.load_weights, update.items())

    copy = replace(kimi, drafter=shutil.copytree(kimi.drafter, folder / "drafter"))
    spec = configure(copy).speculative_config
    seen["intact drafter"] = error_of(check_drafter, spec)
    drafter = load_file(kimi.drafter / "model.safetensors")
    for name, change in DRAFTER_DAMAGE.items():
        save_file(damaged(drafter, name, change), copy.drafter / "model.safetensors")
        seen[name] = error_of(check_drafter, spec)

    # The second of two expert-parallel ranks, whose loader skips the first one's experts.
    parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    config = configure(kimi, enable_ep_weight_filter=True, language_model_only=True, **parallel)
    pose_as(config, tp_rank=1)
    model = initialize_model(config)
    for expert in (3, 4):
        rest = damaged(tensors, f"{LAYER}.mlp.experts.{expert}.up_proj.weight_packed", None)
        seen[f"without expert {expert}"] = error_of(model.load_weights, rest.items())
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return in_child(observe, miniature(), tmp_path_factory.mktemp("kimi"))


@pytest.mark.parametrize("method", [None, "dflash"])
def test_without_our_method_the_model_is_the_stock_one(seen, method):
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2ForCausalLM, DeepseekV2Model

    assert seen["classes"][method] == (DeepseekV2ForCausalLM, DeepseekV2Model)
    assert not any("CheckpointError" in (error or "") for error in seen[method].values())


def test_with_our_method_the_published_config_gets_our_decoder(seen):
    names = [cls.__name__ for cls in seen["classes"]["ddtree"]]
    assert names == ["KimiK26ForCausalLM", "KimiK26Model"]


def test_an_intact_checkpoint_and_a_later_partial_update_load(seen):
    assert (seen["intact"], seen["intact drafter"], seen["update"]) == (None, None, None)


@pytest.mark.parametrize("name", DAMAGE)
def test_a_missing_extra_or_misshapen_tensor_is_named(seen, name):
    assert seen["ddtree"][name].startswith("CheckpointError")
    assert name in seen["ddtree"][name]


@pytest.mark.parametrize("name", DRAFTER_DAMAGE)
def test_a_damaged_drafter_tensor_is_named(seen, name):
    assert seen[name].startswith("CheckpointError")
    assert name in seen[name]


def test_a_rank_needs_only_its_own_experts(seen):
    assert seen["without expert 3"] is None
    assert "experts.4.up_proj.weight_packed" in seen["without expert 4"]
