"""Each family of drafters is held to its own tensors, and read by its own config."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families import moe
from tests.model_executor.test_loading import damaged, doubled, error_of
from vllm_ddtree._harness.child import in_child
from vllm_ddtree._harness.miniatures import qwen

pytestmark = pytest.mark.slow

QKV = "layers.0.self_attn.qkv_proj.weight"
GATE_UP = "layers.0.mlp.gate_up_proj.weight"


def fused_qwen3(folder):
    pair = qwen.miniature()
    tensors = load_file(pair.drafter / "model.safetensors")
    for name, fused, parts in ((QKV, "qkv", "qkv"), (GATE_UP, "gate_up", ("gate", "up"))):
        tensors[name] = torch.cat([tensors.pop(name.replace(fused, part)) for part in parts])
    drafter = shutil.copytree(pair.drafter, folder / "drafter")
    save_file(tensors, drafter / "model.safetensors")
    return qwen.Pair(pair.target, drafter)


def observe(pair):
    """The errors for the whole drafter, and by tensor, for the drafter without it or doubled."""
    from vllm_ddtree.model_executor.drafter import check_drafter

    from tests.model_executor.building import configure

    check = partial(error_of, check_drafter, configure(pair).speculative_config)
    path = pair.drafter / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}

    def check_damaged(name, change):
        save_file(damaged(tensors, name, change), path)
        return check()

    return check(), {name: [check_damaged(name, c) for c in (None, doubled)] for name in tensors}


@pytest.mark.parametrize("write", [moe.laguna, fused_qwen3])
def test_a_whole_drafter_passes_and_any_lost_or_misshapen_tensor_is_named(write, tmp_path):
    whole, errors = in_child(observe, write(tmp_path))
    assert whole is None
    assert QKV in errors
    for name, (lost, misshapen) in errors.items():
        assert misshapen.startswith(f"CheckpointError: the tensor {name} of the drafter has shape")
        if write is fused_qwen3:  # it may store the parts instead
            name = name.replace("qkv_proj", "q_proj").replace("gate_up_proj", "gate_proj")
        assert lost.startswith(f"CheckpointError: the drafter lacks {name}")


def test_lagunas_ropes_and_depth_are_read_from_where_it_keeps_them(tmp_path):
    def findings(pair):
        from tests.model_executor.building import configure
        from vllm_ddtree.spec_decode.startup.pairing import inspect_pair

        return {f.subject: f.detail for f in inspect_pair(configure(pair).speculative_config)}

    pair = moe.laguna(tmp_path)
    config = json.loads((pair.drafter / "config.json").read_text())
    config["dflash_config"]["num_target_layers"] = 40
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": 500000.0}
    (pair.drafter / "config.json").write_text(json.dumps(config))
    found = in_child(findings, pair)
    assert found["tapped layers"] == "the drafter was trained on 40 target layers, not on 3"
    assert found["rope"] == (
        "default, base 500000.0 in the drafter, default, base 10000.0 in the target"
    )
