"""The KV cache that vLLM's own sizing leaves Kimi K2.6, with trees and with linear DFlash."""

import pytest

from tests.rehearsal import users
from tests.rehearsal.pretend.machine import Graph
from tests.rehearsal.pretend.process import on_gpu
from tests.rehearsal.traffic import Core
from vllm_ddtree._harness.miniatures.kimi import PUBLISHED

pytestmark = [pytest.mark.slow, pytest.mark.extended]

LAYERS = 6  # one for each tap; the others' weights are taken out of the chip's memory


def cache_bytes(folder, recipe, change):
    Graph.bytes_per_node *= PUBLISHED.layers // LAYERS
    arguments = users.kimi_recipe(folder, recipe, LAYERS)
    arguments.speculative_config |= change
    arguments.language_model_only = True
    return Core(arguments).runner.extensible_kv_cache.physical_bytes


def test_trees_leave_nine_tenths_of_the_cache_that_dflash_has(tmp_path):
    recipe = "rtx-pro-6000"  # it has by far the least to spare
    arch, memory = users.KIMI_CHIPS[recipe]
    memory -= users.kimi_bytes_left_out(LAYERS)
    chain = {"method": "dflash", "num_speculative_tokens": 7}
    ours, theirs = (on_gpu(arch, memory, cache_bytes, tmp_path, recipe, c) for c in ({}, chain))
    assert ours >= 0.9 * theirs
