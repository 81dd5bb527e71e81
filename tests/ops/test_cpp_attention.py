"""What the C++ attention promises beyond test_attention.py."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch

from vllm_ddtree._harness.attention_cases import MASKS, MLA, PADDED, PADDED_ROWS, make_case
from vllm_ddtree.ops.attention import PagedBatch, paged_attention
from vllm_ddtree.ops.attention.layer import LayerAttention

RAGGED = [(70, 40), PADDED, (0, 3), PADDED_ROWS, (33, 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "options",
    [
        {"sliding_window": 9, "soft_cap": 5.0, "sinks": True, "block_size": 7},
        {"cache_dtype": torch.float8_e4m3fn, "head_size": 21, "block_size": 1},
        MLA,
    ],
    ids=["window", "odd", "mla"],
)
def test_it_matches_the_reference(dtype, mask, options):
    case = make_case(RAGGED, mask=mask, dtype=dtype, **options)
    case.check("cpp")
    case.check("cpp", suffix_only=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [None, 20])
def test_a_node_gets_the_very_bits_of_plain_decoding(dtype, window):
    prefix = 50
    case = make_case([(prefix, 48)], num_heads=6, dtype=dtype, block_size=1, sliding_window=window)
    tree, _ = case.run("cpp")
    pages, parents = case.batch.block_table[0], case.parents[0]
    for node in range(48):
        path = [node]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        table = torch.cat([pages[:prefix], pages[prefix:][path]])[None]
        lengths = torch.tensor([table.shape[1]]).int()
        batch = PagedBatch(table, torch.tensor([0, 1]).int(), lengths, 1)
        alone = torch.empty_like(tree[:1])
        caches = case.key_cache, case.value_cache
        paged_attention(case.query[node, None], *caches, alone, batch, case.params, backend="cpp")
        assert torch.equal(alone[0], tree[node])


def test_the_thread_count_changes_no_bit():
    case, threads = make_case(RAGGED), torch.get_num_threads()
    results = []
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append(case.run("cpp")[0][case.live_rows])
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_layers_that_share_a_steps_arguments_keep_their_own_constants(backend):
    first = make_case(RAGGED)
    params = dataclasses.replace(first.params, sliding_window=5)
    second = dataclasses.replace(first, value_cache=-first.value_cache, params=params)
    cases = first, second
    layers = [LayerAttention(c.key_cache, c.value_cache, c.params, backend) for c in cases]
    out, _ = first.outputs()
    for batch in (first.batch, first.batch, dataclasses.replace(first.batch, ancestors=None)):
        for case, layer in zip(cases, layers, strict=True):
            layer(first.query, out, batch)
            dataclasses.replace(case, batch=batch).assert_matches(out)
    with pytest.raises(ValueError, match="out has shape"):
        layers[0](first.query, out[1:], batch)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_narrower_instruction_sets_pass_the_same_tests(capability):
    files = [__file__, *(f"tests/host/test_{name}.py" for name in ("linear", "sampling", "layers"))]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not extended", *files],
        env=os.environ | {"ATEN_CPU_CAPABILITY": capability},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
