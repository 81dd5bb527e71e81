"""What the host platform cannot run stops the engine's start, and not its first request."""

import json
import shutil

import pytest
import torch

from tests.engines import Engine, EngineError
from tests.families import moe
from vllm_ddtree._harness.miniatures import qwen

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="engines run on the GPU here"),
]
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def register_a_model_that_prefills_with_a_cuda_op():
    """As recurrent layers do, it has other kernels for a prefill than for a decode."""
    from vllm import ModelRegistry
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    class Model(Qwen3ForCausalLM):
        def forward(self, input_ids, positions, **more):
            batches = (get_forward_context().attn_metadata or {}).values()
            if any(metadata.batch.max_query_len > 1 for metadata in batches):
                torch.ops._C.scan_chunks(positions)
            return super().forward(input_ids, positions, **more)

    ModelRegistry.register_model("Qwen3ForCausalLM", Model)


def test_a_cuda_op_that_only_a_prefill_needs_is_named():
    with pytest.raises(EngineError, match=r"cannot run .* CUDA op _C.scan_chunks; run it on a GPU"):
        Engine(qwen.miniature().target, before=register_a_model_that_prefills_with_a_cuda_op)


def test_quantized_linear_layers_are_refused(tmp_path):
    target = shutil.copytree(qwen.miniature().target, tmp_path / "target")
    config = json.loads((target / "config.json").read_text()) | {"quantization_config": FP8}
    (target / "config.json").write_text(json.dumps(config))
    with pytest.raises(EngineError, match=r"fp8\): it has no kernel for its quantized layers"):
        Engine(target, dtype="bfloat16")


def test_lora_on_experts_is_refused(tmp_path):
    with pytest.raises(EngineError, match="no kernel for LoRA on its experts; turn LoRA off"):
        Engine(moe.qwen3_moe(tmp_path).target, enable_lora=True)
