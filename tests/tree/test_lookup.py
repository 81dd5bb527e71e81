import pytest
import torch

from tests.trees import build_tree
from vllm_ddtree.tree import Candidates, DraftTree, Origin, top_candidates
from vllm_ddtree.tree.lookup import find_lookup

GPU = "cuda" if torch.cuda.is_available() else "cpu"
every_backend = pytest.mark.parametrize("backend", ["torch", "cpp", "triton"])
VOCAB, DEPTH = 100, 4
UNRELATED = [99] * DEPTH


def drafts(first_choices, confidence=0.1):
    logits = torch.full((len(first_choices), VOCAB), (1 - confidence) / (VOCAB - 1))
    logits[range(len(first_choices)), first_choices] = confidence
    return top_candidates(logits.log(), 4, backend="torch")


def run(backend, text, lengths, slots, temperature, candidates, max_len):
    device = GPU if backend == "triton" else "cpu"
    parts = (candidates.scores, candidates.tokens, candidates.log_total)
    lookup = find_lookup(
        *(tensor.to(device) for tensor in (text, lengths, slots, temperature)),
        Candidates(*(part.to(device) for part in parts)),
        max_len=max_len,
        backend=backend,
    )
    lookup.tokens, lookup.weights = lookup.tokens.cpu(), lookup.weights.cpu()
    return lookup


def look_up(backend, tokens, candidates=None, max_len=4, temperature=0.0):
    text = torch.tensor([tokens], dtype=torch.int32)
    lengths, slots = torch.tensor([len(tokens)]).int(), torch.tensor([0])
    candidates = candidates or drafts(UNRELATED)
    return run(backend, text, lengths, slots, torch.tensor([temperature]), candidates, max_len)


def path(*args, **kwargs):
    return look_up(*args, **kwargs).tokens[0].tolist()


@every_backend
def test_the_longer_match_beats_the_later_one(backend):
    text = [1, 2, 3, 4, 10, 11, 12, 13, 5, 4, 20, 21, 22, 23, 1, 2, 3, 4]
    assert path(backend, text) == [10, 11, 12, 13]


@every_backend
def test_equal_matches_go_by_the_drafter_then_majority_then_recency(backend):
    early, late = [1, 2, 10, 11], [1, 2, 20, 21]
    text = [30, *early, 31, *late, 32, 1, 2]
    assert path(backend, text, max_len=2) == [20, 21]
    assert path(backend, [33, *early, *text], max_len=2) == [10, 11]
    assert path(backend, text, drafts([10, 99, 99, 99]), max_len=2) == [10, 11]


@every_backend
def test_periodic_text_is_copied_past_its_end(backend):
    assert path(backend, [7, 8, 9] * 6, max_len=9) == [7, 8, 9] * 3


@every_backend
def test_a_copy_resumes_after_a_changed_token(backend):
    assert path(backend, [*range(1, 20), *range(1, 10), 50]) == [11, 12, 13, 14]


@every_backend
def test_a_sure_drafter_bridges_a_token_that_no_source_has(backend):
    text = [1, 2, 3, 4, 5, 6, 50, 1]
    assert path(backend, text, drafts([70, 3, 4, 5], 0.9)) == [70, 3, 4, 5]


@every_backend
def test_the_drafter_can_lead_to_a_source(backend):
    assert path(backend, [1, 2, 3, 4, 5, 6, 50], drafts([2, 3], 0.6)) == [2, 3, 4, 5]


@every_backend
@pytest.mark.parametrize("text", [[5], [1, 2, 3, 4], [1, 2, -1, 3, 1, 2]])
def test_nothing_to_copy_gives_no_path(backend, text):
    lookup = look_up(backend, text)
    assert lookup.tokens.eq(-1).all() and lookup.weights.eq(0).all()


def test_trust_follows_the_evidence():
    def weight(matched, candidates=None, temperature=0.0):
        text = [*range(1, 30), *range(21 - matched, 21)]
        return look_up("torch", text, candidates, temperature=temperature).weights[0, 0]

    assert 0 < weight(1) < weight(4) < weight(16) < 1
    assert weight(1) < 0.5 < 0.9 < weight(16)
    assert weight(4, temperature=1.0) < weight(4)
    assert weight(4, drafts(UNRELATED, 0.95)) < weight(4) < weight(4, drafts([21, 22, 23, 24]))


def test_a_long_copy_takes_the_tree_past_the_drafters_depth():
    candidates, tree = drafts(UNRELATED), DraftTree.empty(1, 12, "cpu")
    lookup = look_up("torch", [*range(1, 60), *range(1, 21)], candidates, max_len=12)
    slots, spine_only = torch.tensor([0]), torch.tensor([False])
    build_tree(tree, candidates, slots, spine_only, lookup, max_depth=12, backend="torch")
    copied = tree.tokens[tree.origins == Origin.LOOKUP].tolist()
    assert len(copied) > 2 * DEPTH and copied == list(range(21, 21 + len(copied)))


@pytest.mark.filterwarnings("ignore:invalid value")  # the interpreter, on the row of NaN
@pytest.mark.parametrize("backend", ["cpp", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("vocab", "depth", "k", "idx_dtype"), [(3, 1, 1, torch.int32), (12, 7, 15, torch.int64)]
)
def test_back_ends_match_the_reference(backend, vocab, depth, k, idx_dtype):
    torch.manual_seed(vocab)
    lengths = torch.tensor([0, 2, 17, 258, 1025, 1026, 2100, 90], dtype=torch.int32)
    # Stale tokens follow each text, and a row's neighbours are tokens too.
    text = torch.randint(vocab, (len(lengths), 2200), dtype=torch.int32)[:, 50:2150]
    text[6, 2080:] = text[6, 1010:1030]  # a match across two spans
    text[7] = torch.arange(2100) % 3
    slots = torch.tensor([6, -1, 0, 3, 1, 7, 5, 2, 4], dtype=idx_dtype)
    logits = 3 * torch.randn(len(slots) * depth, vocab)
    logits[3 * depth] = torch.nan
    inputs = (text, lengths, slots, torch.rand(8), top_candidates(logits, k, backend="torch"), 35)

    expected, found = run("torch", *inputs), run(backend, *inputs)
    assert expected.tokens[1:3].eq(-1).all() and expected.tokens[[0, 3, 5, 6, 8], 0].ge(0).all()
    assert torch.equal(found.tokens, expected.tokens)
    torch.testing.assert_close(found.weights, expected.weights)


@pytest.mark.parametrize("backend", ["cpp", pytest.param("triton", marks=pytest.mark.extended)])
def test_a_long_context_is_searched_from_end_to_end(backend):
    # Two early places decide the first token, and two late ones vote against it.
    text = torch.arange(1000, 1000 + 2**18)
    for start, tail in ((5, [7, 8]), (3000, [7, 9]), (2**18 - 500, [6, 9]), (2**18 - 300, [5, 9])):
        text[start : start + 14] = torch.tensor([*text[-12:], *tail])
    lookup = look_up(backend, text.tolist(), max_len=2)
    expected = look_up("torch", text.tolist(), max_len=2)
    assert lookup.tokens.tolist() == [[7, 9]]
    torch.testing.assert_close(lookup.weights, expected.weights)


def test_bad_arguments_are_refused():
    text, lengths = torch.zeros(3, 8, dtype=torch.int32), torch.ones(3, dtype=torch.int32)
    slots, temperature, candidates = torch.arange(3), torch.zeros(3), drafts(UNRELATED)
    with pytest.raises(ValueError, match="4 rows of candidates for 3 requests"):
        run("cpp", text, lengths, slots, temperature, candidates, 4)
    with pytest.raises(ValueError, match="give int32"):
        run("cpp", text.long(), lengths, slots[:1], temperature, candidates, 4)
    with pytest.raises(ValueError, match="max_len is 0"):
        run("cpp", text, lengths, slots[:1], temperature, candidates, 0)
