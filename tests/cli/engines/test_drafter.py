import shutil

import pytest

from vllm_ddtree.cli.engines.drafter import identify
from vllm_ddtree.cli.errors import CommandError

pytestmark = pytest.mark.slow

PASSES = [1, 2, 3, 4, 5]
QUARTERS = [1, 3, 5, 7]


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


@pytest.mark.parametrize(
    ("name", "family", "lengths"),
    [
        ("dspine", "DSpine", [7]),
        ("mtp-multi", "MTP", [1, 2, 3]),
        ("eagle", "EAGLE", PASSES),
        extended("dflash2", "DFlash2", QUARTERS),
        extended("lilicorr", "LiLiCorr", QUARTERS),
        extended("dspark", "DSpark", QUARTERS),
        extended("xpress", "XPress", [7]),
        extended("eagle3", "EAGLE-3", PASSES),
        extended("draft-model", "draft model", PASSES),
        extended("qwen35-mtp", "MTP", PASSES),
    ],
)
def test_a_drafter_has_its_own_method_at_lengths_that_vllm_takes(miniature, name, family, lengths):
    pair = miniature(name)
    base = {"model": str(pair.drafter)} if pair.drafter else {}
    drafter = identify({"model": str(pair.target), **pair.engine_args}, base)
    assert (drafter.family, drafter.lengths) == (family, lengths)
    assert list(drafter.chains) == [pair.stock | {"num_speculative_tokens": n} for n in lengths]
    assert drafter.takes_passes == (family in ("MTP", "EAGLE", "EAGLE-3", "draft model"))
    assert drafter.least_adaptive_budget == 8


def test_a_subfolder_is_tried_up_to_its_block_whatever_depth_the_trees_have(pair, tmp_path):
    target = shutil.copytree(pair.target, tmp_path / "target")
    shutil.copytree(pair.drafter, target / "dflash")
    drafter = identify({"model": str(target)}, {"speculator_options": {"draft_depth": 2}})
    stock = {"method": "dflash", "model": str(target / "dflash")}
    assert list(drafter.chains) == [stock | {"num_speculative_tokens": n} for n in QUARTERS]


def test_a_missing_mtp_head_is_one_line(pair):
    with pytest.raises(CommandError, match=r"^[^\n]*no MTP head[^\n]*$"):
        identify({"model": str(pair.target)}, {"speculator_options": {"drafter": "mtp"}})
