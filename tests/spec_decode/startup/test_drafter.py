"""Which drafter a config gets, of which family, and how deep it drafts."""

import json
import logging
import shutil

import pytest

from tests.families.drafters import DRAFTERS
from tests.spec_decode.startup.test_support import configure, with_config
from vllm_ddtree._harness.child import in_child
from vllm_ddtree._harness.miniatures import qwen

pytestmark = pytest.mark.slow

FAMILIES = {
    "dflash2": "DFlash2",
    "dspine": "DSpine",
    "lilicorr": "LiLiCorr",
    "dspark": "DSpark",
    "dspark-plain": "DSpark",
    "xpress": "XPress",
    "eagle": "EAGLE",
    "eagle3": "EAGLE-3",
    "draft-model": "draft model",
    "mtp": "MTP",
    "mtp-multi": "MTP",
}


def observe(scratch):
    """One process tries every config. No folder's name tells its family."""
    pairs = {name: DRAFTERS[name](scratch / str(index)) for index, name in enumerate(FAMILIES)}
    plain, seen, notices = qwen.miniature(), {}, []
    configure(plain.target, None)  # vLLM sets its logging up
    handler = logging.Handler()
    handler.emit = lambda record: notices.append(record.getMessage())
    logging.getLogger("vllm.vllm_ddtree").addHandler(handler)

    def note(case, pair, options=None, target=None, **keys):
        from vllm.logger import _print_info_once, _print_warning_once

        _print_info_once.cache_clear(), _print_warning_once.cache_clear(), notices.clear()
        spec = {"method": "ddtree", "model": pair.drafter and str(pair.drafter)} | keys
        try:
            config = configure(target or pair.target, spec | {"speculator_options": options})
        except ValueError as error:
            seen[case] = str(error)
        else:
            spec, said = config.speculative_config, " ".join(notices)
            method = spec.speculator_config
            seen[case] = method.family.name, spec.method, method.depth, method.budget, said

    for name, pair in pairs.items():
        note(name, pair)
        seen[name, "stock"] = pair.stock["method"], pair.stock["num_speculative_tokens"]
    note("deeper", pairs["eagle3"], {"draft_depth": 6})
    note("shorter block", plain, {"draft_depth": 4})
    note("longer block", plain, {"draft_depth": 8})
    note("part of a block", pairs["dspine"], {"draft_depth": 2})
    note("uneven modules", pairs["mtp-multi"], {"draft_depth": 4})
    note("published length", pairs["eagle3"], num_speculative_tokens=2)
    note("chosen budget", pairs["eagle3"], {"budget_policy": "fixed"}, num_speculative_tokens=2)
    note("chain's options", pairs["dspark"], draft_sample_method="probabilistic")
    note("own option", pairs["dspark"], dspark_draft_topk=8)
    note("another's option", pairs["eagle3"], dspark_draft_topk=8)

    both = shutil.copytree(pairs["mtp"].target, scratch / "both")
    width = json.loads((both / "config.json").read_text())["hidden_size"]
    with_config(plain.drafter, both / "dflash", target_hidden_size=width)
    note("subfolder", pairs["mtp"], target=both)
    note("mtp by choice", pairs["mtp"], {"drafter": "mtp"}, target=both)
    note("no mtp", pairs["mtp"], {"drafter": "mtp"}, target=plain.target)
    note("neither", pairs["mtp"], target=plain.target)
    note("none by choice", pairs["mtp"], {"drafter": "none"}, target=both)
    note("none and a model", plain, {"drafter": "none"})
    note("none and a depth", pairs["mtp"], {"drafter": "none", "draft_depth": 2})
    note("nothing at all", pairs["mtp"], {"drafter": "none", "context_lookup": False})
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return in_child(observe, tmp_path_factory.mktemp("configs"))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_checkpoint_gives_the_family_and_its_depth(seen, name):
    assert seen[name][:4] == (FAMILIES[name], *seen[name, "stock"], 31)


def test_draft_depth_overrules_it_within_what_the_drafter_can_do(seen):
    assert (seen["deeper"][2], seen["shorter block"][2]) == (6, 4)
    assert "draft_depth is 8, but the block" in seen["longer block"]
    assert "draft_depth is 2, but the block" in seen["part of a block"]
    assert "draft_depth is 4, which vLLM refuses" in seen["uneven modules"]


def test_a_chains_length_is_taken_as_the_budget_with_advice(seen):
    *_, depth, budget, said = seen["published length"]
    assert (depth, budget) == (2, 2)
    assert "leave it out" in said
    assert seen["chosen budget"][4] == seen["eagle3"][4] == ""


def test_the_stock_methods_options_carry_over_or_are_dropped_with_a_notice(seen):
    assert "ignores draft_sample_method='probabilistic'" in seen["chain's options"][4]
    assert seen["own option"][0] == "DSpark"
    assert "dspark_draft_topk is not an option of the drafter" in seen["another's option"]


def test_with_no_model_it_says_what_it_took_from_the_target(seen):
    assert seen["subfolder"][0] == "DFlash" and "dflash subfolder" in seen["subfolder"][4]
    for case in ("mtp", "mtp by choice"):
        assert seen[case][0] == "MTP" and "MTP head" in seen[case][4]
    assert "no MTP head" in seen["no mtp"]


def test_with_no_drafter_to_be_had_or_wanted_it_drafts_from_the_context(seen):
    assert seen["neither"][:4] == seen["none by choice"][:4] == ("none", None, 0, 31)
    assert "ddtree has no drafter" in seen["neither"][4] and seen["none by choice"][4] == ""
    assert "model is" in seen["none and a model"] and "draft_depth is 2" in seen["none and a depth"]
    assert "nothing could be drafted" in seen["nothing at all"]
