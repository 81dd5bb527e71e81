"""Every family of drafters gives exact trees, whose spine is its stock method's draft."""

from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress
from unittest import mock

import pytest

from tests.engines import Engine, assert_same, generate, runner_of
from tests.families.drafters import DRAFTERS
from tests.trees import first_choices
from vllm_ddtree._harness.miniatures import qwen
from vllm_ddtree.tree import Origin

pytestmark = pytest.mark.slow

COMMON = ("dflash2", "dspark", "eagle3", "draft-model", "qwen35-mtp")
ONE_LIST_A_DEPTH = {"dspark-plain", "xpress", "draft-model"} | {
    name for name in DRAFTERS if "eagle" in name or "mtp" in name
}
PROMPTS = qwen.prompts([30, 9, 90])  # the last is prefilled in chunks
LENGTH = 40
GREEDY = {"max_tokens": LENGTH, "ignore_eos": True}
SEEDED = [GREEDY | {"temperature": t, "seed": 7} for t in (1.0, 0.6, 1.4)]
ENGINE = {"max_num_batched_tokens": 64, "max_num_seqs": 4}


def texts_of(llm, slots):
    states = runner_of(llm).req_states
    return [tuple(states.all_token_ids.gpu[s, : states.total_len.gpu[s]].tolist()) for s in slots]


def answers_and_spines(llm, params, widths=None):
    """The drafter's first choices by the text before, and the most lists below a root's."""
    from vllm_ddtree.spec_decode.observe.survey import cycling_widths

    proposer, spines, forks = runner_of(llm).speculator, {}, []
    write = proposer.write_trees

    def keep(edges, slots):
        forks.append(len({*edges.links[0, : len(first_choices(edges, 0)[0][0])].tolist()} - {-1}))
        for req, text in enumerate(texts_of(llm, slots.tolist())):
            spines[text] = [tokens[0] for tokens, _ in first_choices(edges, req)]
        write(edges, slots)

    narrowed = cycling_widths(llm, widths) if widths else nullcontext()
    with mock.patch.object(proposer, "write_trees", keep), narrowed:
        return generate(llm, PROMPTS, params), spines, max(forks)


def stock_drafts(llm, texts):
    """Each from a prefill of its own, so that no earlier step has a say."""
    speculator, drafts = runner_of(llm).speculator, {}
    propose = speculator.propose

    def keep(batch, *args, **kwargs):
        chains = propose(batch, *args, **kwargs)
        found = zip(texts_of(llm, batch.idx_mapping.tolist()), chains.tolist(), strict=True)
        drafts.update(compress(found, batch.is_prefilling_np))
        return chains

    with mock.patch.object(speculator, "propose", keep):
        generate(llm, [list(text[:-1]) for text in texts], GREEDY | {"max_tokens": 3})
    return {text: drafts[text] for text in texts}


def steps_with_texts(answers):
    """Each step that verified a tree, the text before it, and the step before it."""
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        text, last = (*prompt, answer.tokens[0]), None
        for step in answer.steps:
            if len(text) < len(prompt) + LENGTH:
                yield text, step, last
            text, last = (*text, *step["emitted"]), step


def took_a_side_branch(step):
    return any(step["origins"][node - 1] != Origin.SPINE for node in step["path"])


@dataclass
class Served:
    name: str
    pair: object
    engine: Engine
    plain: dict


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name in COMMON else pytest.mark.extended)
        for name in DRAFTERS
    ],
)
def served(request, tmp_path_factory):
    pair = DRAFTERS[request.param](tmp_path_factory.mktemp("pair"))
    with Engine(pair.target, **pair.engine_args) as engine:
        plain = {"greedy": engine.generate(PROMPTS, GREEDY)}
        plain["seeded"] = engine.generate(PROMPTS, SEEDED)
    with Engine(pair.target, pair.tree_config(), **ENGINE | pair.engine_args) as engine:
        yield Served(request.param, pair, engine, plain)


@pytest.mark.parametrize(("kind", "params"), [("greedy", GREEDY), ("seeded", SEEDED)])
def test_tokens_are_plain_vllms_with_side_branches_accepted(served, kind, params):
    answers = served.engine.generate(PROMPTS, params)
    assert_same(answers, served.plain[kind])
    steps = [step for answer in answers for step in answer.steps]
    accepted = {step["origins"][node - 1] for step in steps for node in step["path"]}
    assert accepted == set(Origin)


def test_the_spine_is_the_stock_draft_from_the_same_text(served):
    answers, spines, forks = served.engine.call(answers_and_spines, GREEDY)
    assert (forks == 1) == (served.name in ONE_LIST_A_DEPTH)
    steps = list(steps_with_texts(answers))
    # A drafter must also keep up through steps that verify little or nothing.
    widths = [15] if served.name == "mtp-multi" else [0, 1, 15, 2]
    narrow, later, _ = served.engine.call(answers_and_spines, GREEDY, widths)
    assert_same(narrow, served.plain["greedy"])
    whole = [(*prompt, *answer.tokens) for prompt, answer in zip(PROMPTS, narrow, strict=True)]
    prefixes = {text[:end] for text in whole for end in range(len(text) - LENGTH + 1, len(text))}
    later = {text: chain for text, chain in later.items() if text in prefixes}

    pair, texts = served.pair, sorted({*later, *(text for text, _, _ in steps)})
    with Engine(pair.target, pair.stock, enable_prefix_caching=False, **pair.engine_args) as stock:
        drafts = stock.call(stock_drafts, texts)
    assert sum(took_a_side_branch(last) for _, _, last in steps if last) >= 3
    assert len({tuple(draft) for draft in drafts.values()}) >= 10
    for text, step, _ in steps:
        assert spines[text] == drafts[text]
        nodes = zip(step["tokens"], step["origins"], strict=True)
        in_tree = [token for token, origin in nodes if origin == Origin.SPINE]
        assert in_tree == drafts[text][: len(in_tree)]
    assert len(later) > 20
    assert later == {text: drafts[text][: len(chain)] for text, chain in later.items()}
