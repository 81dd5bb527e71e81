"""Our Laguna is vLLM's own on a GPU without our method."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.families import moe
from vllm_ddtree._harness.child import in_child

pytestmark = pytest.mark.slow

BIAS = "model.layers.1.mlp.experts.e_score_correction_bias"


def loads_bias(pair):
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm_ddtree.model_executor import laguna

    from tests.model_executor.building import configure, start_rank

    start_rank()
    tensors, found = load_file(pair.target / "model.safetensors"), {}
    with mock.patch.object(laguna, "host_platform", lambda: None):
        for method in (None, "dflash", "ddtree"):
            model = initialize_model(configure(pair, method, dtype="float32"))
            model.load_weights(tensors.items())
            router = model.model.layers[1].mlp.experts.router
            found[method] = torch.equal(router.e_score_correction_bias, tensors[BIAS])
    return found


def test_the_routers_biases_are_loaded_only_with_our_method(tmp_path):
    """Once vLLM loads them itself, this fails, and our subclass can go."""
    found = in_child(loads_bias, moe.laguna(tmp_path))
    assert found == {None: False, "dflash": False, "ddtree": True}
