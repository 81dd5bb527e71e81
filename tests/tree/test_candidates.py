import math

import pytest
import torch

from tests.trees import device_for, each_backend
from vllm_ddtree.tree import Candidates, Noise, merge_candidates, top_candidates
from vllm_ddtree.tree.candidates.reference import gumbel

INF, NAN = math.inf, math.nan
SEEDS = torch.tensor([0, -(2**63), 0x1234_5678_9ABC_DEF0])
POSITIONS = torch.tensor([7, 0, 2**20 + 3])


def randn(*shape):
    return 3 * torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def run(backend, logits, k, weights=None, use_fp64=False, token_ids=None, **options):
    device = device_for(backend)
    noise = None
    if weights is not None:
        fields = (SEEDS, POSITIONS, *torch.tensor(weights))
        noise = Noise(*(field[: len(logits)].to(device) for field in fields), use_fp64)
    if token_ids is not None:
        options["token_ids"] = token_ids.to(device)
    got = top_candidates(logits.to(device), k, noise, backend=backend, **options)
    return Candidates(got.scores.cpu(), got.tokens.cpu(), got.log_total.cpu())


def assert_is_sorted_top(got, logits, k, token_ids=None):
    token_ids = range(logits.shape[1]) if token_ids is None else token_ids.tolist()
    for row, scores in enumerate(logits.float().tolist()):
        usable = [pair for pair in zip(scores, token_ids, strict=True) if pair[0] > -INF]
        best = (sorted(usable, key=lambda pair: (-pair[0], pair[1])) + [(-INF, -1)] * k)[:k]
        assert list(zip(got.scores[row].tolist(), got.tokens[row].tolist(), strict=True)) == best
        total = torch.tensor([score for score, _ in usable], dtype=torch.float64).logsumexp(0)
        assert got.log_total[row].item() == pytest.approx(total.item(), abs=1e-5)


def assert_same(got, expected):
    assert torch.equal(got.tokens, expected.tokens)
    torch.testing.assert_close(got.scores, expected.scores, atol=1e-5, rtol=0)
    torch.testing.assert_close(got.log_total, expected.log_total, atol=1e-5, rtol=0)


@each_backend
@pytest.mark.parametrize(
    ("vocab_size", "k", "dtype"),
    [
        (1, 1, torch.float32),
        (5, 9, torch.float64),
        (32, 32, torch.bfloat16),
        (1003, 1, torch.float16),
        (1003, 17, torch.bfloat16),
        (9001, 63, torch.float32),
        (9001, 512, torch.bfloat16),
        pytest.param(163_840, 512, torch.bfloat16, marks=pytest.mark.extended),
        pytest.param(151_936, 15, torch.float32, marks=pytest.mark.extended),
    ],
)
def test_candidates_are_the_top_of_a_sort(backend, vocab_size, k, dtype):
    padded = randn(2, vocab_size + 3).to(dtype)
    padded[1] -= 40
    padded[:, vocab_size:] = 100  # a padded vocabulary is sliced off, and must not be read
    logits = padded[:, :vocab_size]
    assert_is_sorted_top(run(backend, logits, k), logits, k)


@each_backend
@pytest.mark.parametrize("shuffled", [False, True])
def test_ties_go_to_the_lower_token(backend, shuffled):
    zeros = torch.zeros(700).copysign(randn(700))
    logits = torch.stack([zeros, randn(700).round().clamp(max=4) + 0.1, torch.arange(700.0) // 9])
    token_ids = randn(5000).argsort()[:700] if shuffled else None
    assert_is_sorted_top(run(backend, logits, 20, token_ids=token_ids), logits, 20, token_ids)


@each_backend
def test_nan_and_minus_infinity_are_never_candidates(backend):
    logits = randn(4, 100)
    logits[0], logits[1], logits[2, 3:], logits[3, ::2] = NAN, -INF, -INF, -NAN
    assert_is_sorted_top(run(backend, logits, 8), logits, 8)


@each_backend
def test_an_overflowed_logit_wins_with_a_finite_score(backend):
    got = run(backend, torch.tensor([[1.0, INF, 2.0]]), 2)
    assert got.tokens.tolist() == [[1, 2]]
    assert got.scores[0, 0] == got.log_total[0] == torch.finfo(torch.float32).max


@pytest.mark.parametrize("backend", ["cpp", "triton"])
@pytest.mark.parametrize("use_fp64", [False, True])
@pytest.mark.parametrize("reduced", [False, True])
def test_noisy_candidates_match_the_reference(backend, use_fp64, reduced):
    ids = {"token_ids": randn(9000).argsort()[:4501]} if reduced else {"token_offset": 77}
    arguments = (randn(3, 4501).bfloat16(), 12, [[1.0, 1.0, 1.4], [1.0, 0.0, 0.5]], use_fp64)
    assert_same(run(backend, *arguments, **ids), run("torch", *arguments, **ids))


@pytest.mark.parametrize("backend", ["cpp", "triton"])
@pytest.mark.parametrize("use_fp64", [False, True])
def test_noise_is_accurate_in_both_tails(backend, use_fp64):
    draws = gumbel(SEEDS[:1], POSITIONS[:1], torch.arange(20_000), use_fp64)
    ranked = draws.argsort()
    token_ids = torch.cat([ranked[:8], ranked[200:-200:200], ranked[-8:]])
    size = len(token_ids)
    got = run(backend, torch.zeros(1, size), size, [[1.0], [1.0]], use_fp64, token_ids)
    torch.testing.assert_close(got.scores[0], draws[token_ids].flip(0), atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("use_fp64", [False, True])
def test_the_best_noisy_candidate_is_what_vllm_samples(use_fp64):
    sampler = pytest.importorskip("vllm.v1.worker.gpu.sample.gumbel")
    device = device_for("triton")
    logits, temperature = randn(3, 2000) / 10, torch.tensor([1.0, 0.7, 1.5])
    weights = [(1 / temperature).tolist(), [1.0] * 3]
    got = [run(backend, logits, 6, weights, use_fp64) for backend in ("torch", "cpp", "triton")]
    for rank in range(6):  # with its pick banned, vLLM picks the next candidate
        tensors = (t.to(device) for t in (logits, torch.arange(3), temperature, SEEDS, POSITIONS))
        picks = sampler.gumbel_sample(*tensors, True, is_drafting=False, use_fp64=use_fp64).cpu()
        assert all(torch.equal(each.tokens[:, rank], picks) for each in got)
        logits = logits.scatter(1, picks[:, None], -INF)


@each_backend
@pytest.mark.parametrize("weights", [None, [[1.0, 2.0], [0.5, 0.0]]])
def test_merged_shards_equal_the_whole(backend, weights):
    logits = randn(2, 205).round()
    logits[1, 100:] = -INF
    parts = [
        run(backend, logits[:, first : first + 100], 9, weights, token_offset=first)
        for first in (200, 0, 100, 300)  # a short shard, and one that is all padding
    ]
    fields = ([getattr(part, name) for part in parts] for name in Candidates.__slots__)
    merged = merge_candidates(Candidates(*map(torch.stack, fields)))
    assert_same(merged, run(backend, logits, 9, weights))


def test_bad_arguments_are_named():
    logits = randn(2, 8)
    with pytest.raises(ValueError, match="at least 1 candidate"):
        top_candidates(logits, 0, backend="torch")
    with pytest.raises(ValueError, match="one id for each column"):
        top_candidates(logits, 1, token_ids=torch.arange(7), backend="torch")
    with pytest.raises(ValueError, match="3 seeds for 2 rows"):
        top_candidates(logits, 1, Noise(SEEDS, POSITIONS, *torch.ones(2, 3)), backend="torch")
    with pytest.raises(ValueError, match="unknown back end 'metal'"):
        top_candidates(logits, 1, backend="metal")
    with pytest.raises(ValueError, match=r"dense torch\.int64 .* got torch\.int32"):
        top_candidates(logits, 1, token_ids=torch.arange(8).int(), backend="cpp")
    with pytest.raises(ValueError, match="needs a dense tensor"):
        top_candidates(logits, 1, token_ids=torch.arange(16)[::2], backend="triton")


@each_backend
def test_each_row_may_have_tokens_of_its_own(backend):
    logits, weights = randn(3, 16), [[1, 0.9, 0.8], [0.5, 0, 1]]
    token_ids = torch.randperm(5000, generator=torch.Generator().manual_seed(0))[:48].view(3, 16)
    got = run(backend, logits, 16, weights, token_ids=token_ids)
    for row, own in enumerate(token_ids):
        alone = run("torch", logits, 16, weights, token_ids=own)
        assert_same(*(Candidates(*(field[row] for field in c.tensors)) for c in (got, alone)))
