"""Gemma 4 on the pretend GPU, where vLLM gives it a composite of two attention back ends."""

import json
from unittest import mock

import pytest

from tests.rehearsal.pretend.process import on_gpu
from tests.rehearsal.test_serving import B200, OUR_KERNELS, num_rows, target_launches
from tests.rehearsal.traffic import Core

pytestmark = pytest.mark.slow

SOFT_CAP = 50.0


def rehearse(folder):
    from vllm import AsyncEngineArgs

    from tests.engines import ddtree
    from tests.families.attention_miniatures import gemma4

    pair = gemma4(folder, head_size=256, attn_logit_softcapping=SOFT_CAP)
    config = pair.drafter / "config.json"
    window = {"layer_types": ["sliding_attention"], "use_sliding_window": True}
    config.write_text(json.dumps(json.loads(config.read_text()) | window | {"sliding_window": 64}))
    spec = ddtree(pair.drafter, 15) | {"attention_backend": "FLASH_ATTN"}
    settings = {"dtype": "bfloat16", "max_num_seqs": 8, "limit_mm_per_prompt": {"video": 0}}
    arguments = AsyncEngineArgs(str(pair.target), speculative_config=spec, **settings)
    core = Core(arguments, decode_cudagraph_capture_request_sizes=[2])
    core.add([40, 50])
    trees = core.run(3)[-1]
    core.add([3, 12, 100])
    ranges = mock.Mock(side_effect=[{0: []}, {0: [(1, 9)]}, {0: []}])
    with mock.patch("vllm.v1.worker.gpu.model_states.default.compute_mm_prefix_ranges", ranges):
        (mixed,) = core.run(1)
    groups = [group for groups in core.runner.attn_groups for group in groups]
    flashinfer = [one.causal_builder for group in groups for one in group.metadata_builders]
    return trees, mixed, {builder._num_speculative_tokens for builder in flashinfer}


def test_trees_keep_their_graph_and_an_image_its_mask_under_a_composite(tmp_path):
    trees, mixed, num_drafts = on_gpu(*B200, rehearse, tmp_path)
    assert (trees.drafts, trees.mode) == ([15, 15], "FULL")  # though the drafter has a window
    assert [given["SOFT_CAP"] for given in target_launches(trees, OUR_KERNELS)] == [SOFT_CAP] * 5
    assert num_drafts == {15}  # or else FlashInfer trusts lengths that count rejected nodes

    assert mixed.rows == [16, 16, 3, 12, 100]
    assert num_rows(target_launches(mixed, OUR_KERNELS)) == 5 * (16 + 16 + 3)
    # Only the sliding layers look ahead.
    stock = target_launches(mixed, ("kernel_unified_attention",))
    assert [given["USE_MM_PREFIX"] for given in stock] == [True, False, True, True, False]
