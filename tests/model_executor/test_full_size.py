"""The published dimensions on the meta device: every tensor finds its parameter, and fills it."""

from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch

from vllm_ddtree._harness.child import in_child
from vllm_ddtree._harness.miniatures import kimi as miniatures
from vllm_ddtree._harness.miniatures.kimi import GROUP, PUBLISHED

pytestmark = pytest.mark.slow

SOME_EXPERTS = (0, 37, 383)  # a whole layer has 384, and loading all 60 layers takes a minute


def published_tensors():
    for name, shape in (*miniatures.text_shapes(PUBLISHED), *miniatures.vision_shapes(PUBLISHED)):
        if ".experts." in name:
            rows, columns = shape
            yield f"{name}_packed", meta((rows, columns // 8), torch.int32)
            yield f"{name}_scale", meta((rows, columns // GROUP))
            yield f"{name}_shape", meta((2,), torch.int32)
        else:
            yield name, meta(shape, torch.float32 if "e_score" in name else torch.bfloat16)


@cache
def meta(shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def storage(tensor):
    return tensor.untyped_storage()._cdata


@contextmanager
def counting_copies():
    """Count the elements copied to each storage. A copy must neither crop nor broadcast."""
    copied = Counter()

    def copy_(target, source, non_blocking=False):
        assert target.shape == source.shape
        shares = source.untyped_storage().nbytes() / source.nbytes
        assert shares in (1, 3, 8, 24), source.shape  # the tower's wqkv is three tensors in one
        copied[storage(target)] += source.numel()
        return target

    with mock.patch.object(torch.Tensor, "copy_", copy_):
        yield copied


def unfilled(model, copied, share_of_experts=1):
    return [
        name
        for name, parameter in model.named_parameters()
        # No kernel reads the shape records, and this checkpoint has no KV scales.
        if not (name.endswith("_shape") or ".mla_attn." in name)
        and copied[storage(parameter)]
        != round(parameter.numel() * (share_of_experts if ".routed_experts.w" in name else 1))
    ]


def load_ranks(folder, tp, pp, experts):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models.kimi_k25 import KimiK25ForConditionalGeneration as Stock
    from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM
    from vllm.model_executor.models.utils import PPMissingLayer
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
    from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers

    from tests.model_executor.building import configure, pose_as, start_rank

    kimi = miniatures.write_configs(folder, PUBLISHED)
    sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
    config = configure(kimi, dtype="bfloat16", distributed_executor_backend="mp", **sizes)
    start_rank()
    current_platform.current_device = lambda: "meta"  # where the wrapper moves its tower

    by_layer = defaultdict(list)  # routed experts by layer, and all else under None
    for name, tensor in published_tensors():
        by_layer[int(name.split(".")[3]) if ".experts." in name else None].append((name, tensor))

    def is_chosen(name):
        return ".experts." not in name or int(name.split(".")[6]) in experts

    def load_chosen(self, weights, load=Stock.load_weights):
        """Our checks see every tensor, and vLLM's slower loader the chosen ones."""
        return load(self, ((name, tensor) for name, tensor in weights if is_chosen(name)))

    # vLLM remembers a stage's missing layers by `id(model)`, which a freed model would pass on.
    models, stages, caches = [], [], []
    for stage in range(pp):
        pose_as(config, tp_rank=tp - 1, pp_rank=stage)
        config.compilation_config.static_forward_context.clear()
        with set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
            model = initialize_model(config)
        models.append(model)
        decoder = model.language_model.model
        layers = range(decoder.start_layer, decoder.end_layer)
        with counting_copies() as copied, mock.patch.object(Stock, "load_weights", load_chosen):
            model.load_weights(item for layer in (None, *layers) for item in by_layer[layer])
        set_eagle3_aux_hidden_state_layers(model, config.speculative_config, use_pp=pp > 1)
        with set_current_vllm_config(config):
            caches.append(get_kv_cache_layer_configs(config))
        stages.append(
            {
                "layers": list(layers),
                "unfilled": unfilled(model, copied, len(experts) / PUBLISHED.experts),
                "has_embedding": not isinstance(decoder.embed_tokens, PPMissingLayer),
                "taps": [len(keys) for keys in decoder.aux_hidden_state_slot_keys()],
                "bytes": sum(parameter.nbytes for parameter in model.parameters()),
            }
        )

    with set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
        drafter = initialize_model(
            config, model_config=config.speculative_config.draft_model_config
        )
    assert isinstance(drafter, DFlashQwen3ForCausalLM)
    with counting_copies() as copied, set_current_vllm_config(config):
        drafter.load_weights((n, meta(shape)) for n, shape in miniatures.drafter_shapes(PUBLISHED))
    assert drafter.lm_head.weight.shape == model.language_model.lm_head.weight.shape
    assert drafter.model.embed_tokens.weight.shape == decoder.embed_tokens.weight.shape
    for layer in drafter.model.layers:
        layer.self_attn.attn.is_draft_layer = True
    with set_current_vllm_config(config):
        caches[-1] = get_kv_cache_layer_configs(config)
    return stages, unfilled(drafter, copied), plan_caches(config, caches)


def plan_caches(config, caches):
    """How many layers each cache group has, and how many tokens 32 GiB a rank hold."""
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs

    config.cache_config.kv_cache_layout = "LBNHC"
    groups = get_global_kv_cache_groups(config, caches)
    plans = get_kv_cache_configs(config, caches, [32 * 2**30] * len(caches), groups)
    num_tokens = plans[0].num_blocks * config.cache_config.block_size
    return [len(group.layer_names) for group in groups], num_tokens


@pytest.mark.parametrize(
    "experts",
    [
        pytest.param(SOME_EXPERTS, id="some-experts"),
        pytest.param(range(PUBLISHED.experts), id="all-experts", marks=pytest.mark.extended),
    ],
)
@pytest.mark.parametrize(("tp", "pp"), [(8, 1), (1, 8)], ids=["tp8", "pp8"])
def test_every_published_tensor_fills_its_parameter(tmp_path, tp, pp, experts):
    stages, unfilled_in_drafter, cache_plan = in_child(load_ranks, tmp_path, tp, pp, experts)

    assert [layer for stage in stages for layer in stage["layers"]] == list(range(61))
    assert [stage["unfilled"] for stage in stages] == [[]] * pp
    # The first two are the target's; the third is for drafters that ship a mask of their own.
    shared = {"model.embed_tokens.weight", "lm_head.weight", "model.mask_embedding"}
    assert set(unfilled_in_drafter) == shared
    assert [stage["has_embedding"] for stage in stages] == [i in (0, pp - 1) for i in range(pp)]
    gib = tp * sum(stage["bytes"] for stage in stages) / 2**30
    assert 554 < gib < 575  # the checkpoint's size, plus what several ranks hold
    # At TP 8 the drafter's windowed layers get a group of their own; a stage's are too wide.
    assert cache_plan == {8: ([62, 5], 481_024), 1: ([67], 1_052_672)}[tp]
    if pp == 8:
        received, sent = zip(*(stage["taps"] for stage in stages), strict=True)
        assert received == (0, 1, 2, 2, 3, 4, 4, 5)
        assert sent == (1, 1, 0, 1, 1, 0, 1, 0)
