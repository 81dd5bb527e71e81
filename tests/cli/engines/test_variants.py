import pytest

from vllm_ddtree.cli.engines import configs, variants
from vllm_ddtree.cli.engines.drafter import Drafter
from vllm_ddtree.cli.errors import CommandError

KEPT = {"model": "a", "attention_backend": "FLASH_ATTN"}
BASE = KEPT | {"num_speculative_tokens": 23, "speculator_options": {"max_depth": 4}}
CHAINS = tuple(configs.chain(BASE, "draft_model", length) for length in (1, 2))
DRAFTER = Drafter("draft model", "draft_model", 2, True, CHAINS)


def chosen(*names, base=BASE, drafter=DRAFTER):
    return {variant.name: variant for variant in variants.choose(names, base, lambda: drafter)}


@pytest.mark.parametrize("name", ["stock", "Draft-Model", "draft_model"])
def test_the_stock_method_has_its_own_name_and_the_users_settings(name):
    found = chosen(name)
    assert list(found) == ["draft_model-1", "draft_model-2"]
    assert {variant.family for variant in found.values()} == {"draft_model"}
    own = {"method": "draft_model", "num_speculative_tokens": 2}
    assert found["draft_model-2"].speculative_config == KEPT | own


def test_a_length_that_is_asked_for_has_a_row_of_its_own():
    for names in (("stock", "stock-2"), ("draft_model-2", "stock")):
        families = {name: variant.family for name, variant in chosen(*names).items()}
        assert families == {"draft_model-1": "draft_model", "draft_model-2": "draft_model-2"}


def test_trees_keep_the_users_settings_as_far_as_their_budget_allows():
    found = chosen("ddtree", "no-lookup-7", "ddtree-3", drafter=None)
    assert found["ddtree"].speculative_config == BASE | {"method": "ddtree"}
    options = {name: configs.options_of(v.speculative_config) for name, v in found.items()}
    assert options["no-lookup-7"] == {"max_depth": 4, "context_lookup": False}
    assert options["ddtree-3"] == {}


@pytest.mark.parametrize(("on_host", "rivals"), [(True, {"ngram"}), (False, {"ngram", "suffix"})])
def test_with_no_drafter_the_rivals_copy_from_the_context(monkeypatch, on_host, rivals):
    monkeypatch.setattr(variants, "on_host", lambda: on_host)
    base = {"prompt_lookup_max": 3, "speculator_options": {"drafter": "none"}}
    found = chosen("stock", base=base, drafter=Drafter("none", None))
    assert {variant.family for variant in found.values()} == rivals
    assert found["ngram-7"].speculative_config == {
        "method": "ngram",
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 3,
        "num_speculative_tokens": 7,
    }


def test_suffix_decoding_gets_no_drafter_and_cannot_copy_an_earlier_run():
    assert chosen("suffix-3")["suffix-3"].speculative_config == {
        "method": "suffix",
        "suffix_decoding_corpus_tokens": 0,
        "num_speculative_tokens": 3,
    }


@pytest.mark.parametrize(
    ("typed", "config"),
    [
        ('{"model": "b"}', {"model": "b"}),
        ('{"speculator_options": {"drafter": "mtp"}}', {"speculator_options": {"drafter": "mtp"}}),
        ('{"method": "eagle3"}', KEPT | {"method": "eagle3"}),
        (
            '{"speculator_options": {"kernels": "cpp"}}',
            BASE | {"speculator_options": {"max_depth": 4, "kernels": "cpp"}},
        ),
    ],
)
def test_a_custom_variant_builds_on_the_base_unless_it_has_its_own_drafter(typed, config):
    assert chosen(f"mine={typed}")["mine"].speculative_config == {"method": "ddtree"} | config


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["dflash"], "a drafter of the draft model family; write stock"),
        (["ddtree", 'ddtree={"model": "b"}'], "holds ddtree twice"),
    ],
)
def test_a_variant_that_cannot_be_is_named(names, message):
    with pytest.raises(CommandError, match=message):
        chosen(*names)
