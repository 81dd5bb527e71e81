"""In real engines, each launch of a stand-in is compared with vLLM's interpreted kernel."""

from collections import Counter

import pytest
import torch

from tests.engines import Engine, generate, runner_of
from tests.families import hybrids
from vllm_ddtree._harness.miniatures import qwen

pytestmark = pytest.mark.slow

REPEATING = [5, 6, 7, 8, 5, 6, 9, 5, 6, 7] * 3


def compare_launches(llm, prompts, params):
    """Returns how many launches of each kernel changed a tensor."""
    from vllm.v1.worker import utils
    from vllm.v1.worker.gpu import input_batch

    from vllm_ddtree.host import kernels

    tables = runner_of(llm).block_tables
    by_address = [*(table.gpu for table in tables.block_tables), *tables.input_block_tables]
    for layer in runner_of(llm).compilation_config.static_forward_context.values():
        by_address += layer.kv_cache if isinstance(getattr(layer, "kv_cache", None), tuple) else ()
    names = {id(stand_in): name for name, stand_in in kernels.stand_ins().items()}
    launch_natively, changes = kernels.NativeKernel.__getitem__, Counter()

    def launch_both(kernel, grid, *args, **kwargs):
        name = names[id(kernel)]
        tensors = [
            a for a in (*args, *by_address) if torch.is_tensor(a) and a.dtype != torch.uint64
        ]
        before = [tensor.clone() for tensor in tensors]
        kernel.__wrapped__[grid](*args, **kwargs)
        expected = [tensor.clone() for tensor in tensors]
        for tensor, saved in zip(tensors, before, strict=True):
            tensor.copy_(saved)
        launch_natively(kernel, grid)(*args, **kwargs)
        for tensor, want in zip(tensors, expected, strict=True):
            if name.endswith("_ngram_scan_kernel") and tensor is args[5]:
                tensor, want = tensor.amax(1), want.amax(1)  # only a row's best is ever read
            torch.testing.assert_close(tensor, want, equal_nan=True, msg=f"{name}: {{}}".format)
        changes[name] += not all(map(torch.equal, before, expected))

    kernels.NativeKernel.__getitem__ = lambda k, grid: (
        lambda *a, **kw: launch_both(k, grid, *a, **kw)
    )
    generate(llm, prompts, params)
    # Only earlier pipeline stages launch this one.
    slots, starts = torch.tensor([2, 0]), torch.tensor([0, 5, 6]).int()
    input_batch.post_update_num_computed_tokens(slots, torch.arange(3).int(), starts)
    # A young engine's blocks are zero already.
    pool = torch.ones(2, 4, 50)
    by_address.append(pool)
    pieces = torch.tensor([piece.data_ptr() for piece in pool], dtype=torch.uint64)
    strides, sizes, blocks = torch.tensor([[50, 20], [37, 5], [3, 1]])
    utils._zero_kv_blocks_kernel[2, 2, 3](pieces, strides, sizes, blocks, BLOCK_SIZE=16)
    return +changes, set(kernels.KERNELS)


def test_every_stand_in_does_what_vllms_kernel_does():
    from vllm.sampling_params import StructuredOutputsParams

    pair = qwen.miniature(window=8)
    sampled = {"temperature": 0.8, "seed": 1, "max_tokens": 10}
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.2}
    params = [
        sampled | penalties | {"min_p": 0.05, "logprobs": 3},
        sampled | {"allowed_token_ids": [97, 98, 99], "logit_bias": {97: 2.5}, "bad_words": ["aa"]},
        sampled
        | {"structured_outputs": StructuredOutputsParams(regex="[a-f]{2}"), "min_tokens": 4},
        {"max_tokens": 12, "min_tokens": 6, "bad_words": ["b"]},
    ]
    sizes = {"max_model_len": 64, "max_num_seqs": 3, "max_num_batched_tokens": 48, "block_size": 4}
    dflash = {"method": "dflash", "model": str(pair.drafter), "num_speculative_tokens": 3}
    sizes["kv_cache_memory_bytes"] = 2**21
    with Engine(pair.target, dflash, model_impl="transformers", **sizes) as engine:
        assert engine.call(lambda llm: runner_of(llm).block_tables.has_sliding_window_groups)
        changes, names = engine.call(compare_launches, qwen.prompts([9, 50, 3, 20]), params)

    ngram = {"method": "ngram", "num_speculative_tokens": 3}
    ngram |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    sizes["max_model_len"] = 128
    with Engine(qwen.miniature().target, ngram, **sizes) as engine:
        params = [{"max_tokens": 6, "allowed_token_ids": [5, 6, 7]}, {"max_tokens": 3}]
        more, _ = engine.call(compare_launches, [REPEATING * 3, [1, 2]], params)

    pair = hybrids.miniature("qwen3.5")
    sizes |= {"block_size": 16, "language_model_only": True}
    for layout in ("SD", "DS"):
        env = {"VLLM_SSM_CONV_STATE_LAYOUT": layout}
        with Engine(pair.target, dflash, env=env, **sizes) as engine:
            prompts = qwen.prompts([11, 29])
            more += engine.call(compare_launches, prompts, {"max_tokens": 10})[0]
    assert set(changes + more) == names
