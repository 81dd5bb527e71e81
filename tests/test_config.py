"""`speculator_options` as people type them."""

import pytest

from vllm_ddtree.config import TreeOptions, check_budget, parse_options


def test_the_defaults():
    assert parse_options(None, 31).model_dump() == {
        "drafter": "auto",
        "draft_depth": None,
        "max_depth": None,
        "budget_policy": "adaptive",
        "context_lookup": True,
        "kernels": "auto",
    }


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ({"max_depth": "5"}, {"max_depth": 5}),
        ({"max_depth": 5.0}, {"max_depth": 5}),
        ({"max_depth": None}, {}),
        ({"Budget-Policy": " Fixed"}, {"budget_policy": "fixed"}),
        ({"context_lookup": "False"}, {"context_lookup": False}),
        ({"context_lookup": 0}, {"context_lookup": False}),
        ({"Drafter": "MTP", "draft-depth": "2"}, {"drafter": "mtp", "draft_depth": 2}),
        ({"KERNELS": "CUDA"}, {"kernels": "cuda"}),
    ],
)
def test_quotes_and_letter_case_do_not_matter(typed, meant):
    assert parse_options(typed, 15) == TreeOptions(**meant)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ({"max_dept": 3}, "did you mean 'max_depth'"),
        ({"lookup": True}, "did you mean 'context_lookup'"),
        ({"budget": 3}, "the budget is num_speculative_tokens"),
        ({"zzz": 1}, "the options are drafter, draft_depth, max_depth"),
        (
            {"budget_policy": "auto"},
            "budget_policy is 'auto'; input should be 'fixed' or 'adaptive'",
        ),
        ({"context_lookup": "maybe"}, "context_lookup is 'maybe'"),
        ({"max_depth": 0}, "max_depth is 0; input should be greater than or equal to 1"),
        ({"draft_depth": 0}, "draft_depth is 0"),
        ({"drafter": "eagle3"}, "drafter is 'eagle3'; input should be 'auto', 'mtp' or 'none'"),
        ({"max_depth": 2.5}, "max_depth is 2.5"),
        ({"max_depth": True}, "max_depth is True"),
        ({"max_depth": 16}, "max_depth is 16, but a tree of 15 nodes"),
    ],
)
def test_a_mistake_is_named_in_one_line(typed, message):
    with pytest.raises(ValueError, match=message) as caught:
        parse_options(typed, 15)
    assert "\n" not in str(caught.value)


def test_the_budget_has_a_limit():
    check_budget(512)
    with pytest.raises(ValueError, match=r"is 513, but a tree holds at most 512"):
        check_budget(513)
