from types import SimpleNamespace

import pytest
import torch
import triton

from tests.triton_compile import CHIPS
from vllm_ddtree._harness.attention_cases import MLA, make_case
from vllm_ddtree.ops.attention import triton as launcher
from vllm_ddtree.ops.attention.triton_tiles import Chip, Tile, count_splits, fit_tile

H100 = Chip(90, 227 * 1024, 132)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs its own tiles")
@pytest.mark.parametrize("arch", [86, 90, 100])
@pytest.mark.parametrize("cache_dtype", [None, torch.float8_e4m3fn])
@pytest.mark.parametrize("layer", [{"num_kv_heads": 1}, MLA], ids=["gqa", "mla"])
def test_each_chips_tiles_give_the_right_result(arch, cache_dtype, layer, monkeypatch):
    kib, num_sms = CHIPS[arch]
    monkeypatch.setattr(launcher, "describe_chip", lambda device: Chip(arch, kib * 1024, num_sms))
    for request in ((70, 2), (5, 35)):
        make_case([request], dtype=torch.float16, cache_dtype=cache_dtype, **layer).check("triton")


def loader(limit):
    def load(tile):
        shared = (tile.rows + tile.keys * tile.num_stages) * 1024
        if shared > limit:
            raise triton.OutOfResources(shared, limit, "shared memory")
        return SimpleNamespace(n_regs=128, metadata=SimpleNamespace(shared=shared))

    return load


def test_a_tile_shrinks_until_it_fits():
    assert fit_tile(H100, Tile(64, 64, 4), loader(227 * 1024)) == Tile(64, 32, 4)
    assert fit_tile(H100, Tile(64, 64, 4), loader(64 * 1024)) == Tile(16, 16, 4, 3, per_sm=3)
    with pytest.raises(triton.OutOfResources):
        fit_tile(H100, Tile(64, 64, 4), loader(1024))


def test_splits_fill_the_chip_within_a_bounded_workspace():
    tile = Tile(64, 64, 4, per_sm=2)
    for num_programs in range(1, 600):
        num_splits = count_splits(H100, tile, num_programs, max_splits=1000)
        assert num_programs * num_splits > 132
        assert num_splits == 1 or num_programs * num_splits <= 4 * 132
    assert [count_splits(H100, tile, 1, max_splits) for max_splits in (0, 3)] == [1, 3]
