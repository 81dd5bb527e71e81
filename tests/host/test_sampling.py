"""The native samplers against vLLM's own, run in Triton's interpreter."""

import pytest
import torch
import triton.language as tl

pytestmark = [
    pytest.mark.slow,  # vLLM's samplers take seconds to import
    pytest.mark.skipif(torch.cuda.is_available(), reason="the originals need the interpreter"),
]

VOCAB = 1031  # past one of vLLM's blocks, and no multiple of a vector
TEMPERATURES = torch.tensor([0.0, 1.0, 0.6, 1.7])
SEEDS = torch.tensor([3, -(2**62) - 5, 2**40 + 11, 0])


@pytest.fixture(scope="module")
def stand_in():
    from vllm_ddtree.host import kernels

    return {name.rpartition(".")[2]: value for name, value in kernels.stand_ins().items()}


class TypedLoops:
    """`triton.language`, but a loop's counter has the `.to` that only compiled code gives it."""

    class Counter(int):
        def to(self, dtype):
            return int(self)

    def range(self, *bounds, **hints):
        return map(self.Counter, range(*bounds))

    def __getattr__(self, name):
        return getattr(tl, name)


def make_logits(num_rows, dtype=torch.float32, tied=False, vocab=VOCAB):
    """Row-strided, with some tokens masked."""
    generator = torch.Generator().manual_seed(num_rows)
    logits = 3 * torch.randn(num_rows, vocab + 5, generator=generator)
    logits[torch.rand(logits.shape, generator=generator) < 0.1] = -torch.inf
    return (logits.round().clamp(max=5) if tied else logits).to(dtype)[:, :vocab]


@pytest.mark.parametrize(
    ("dtype", "tied", "scale", "drafting", "fp64"),
    [
        (torch.float32, False, False, False, False),
        (torch.float32, True, True, True, False),
        (torch.bfloat16, True, False, False, False),
        (torch.float16, False, True, False, True),
    ],
)
def test_gumbel_sampling_picks_vllms_tokens(stand_in, dtype, tied, scale, drafting, fp64):
    logits, slots = make_logits(15, dtype, tied), torch.arange(15) % 5 - 1
    args = logits, slots, TEMPERATURES, SEEDS, 37 * torch.arange(15), scale, drafting
    sample = stand_in["gumbel_sample"]
    picks = sample(*args, use_fp64=fp64)
    assert torch.equal(picks, sample.__wrapped__(*args, use_fp64=fp64))
    assert (picks != logits.argmax(1)).sum() >= 4


@pytest.mark.parametrize("spread", [0.0, 1.0, 4.0])
def test_skipping_hopeless_tokens_never_changes_a_pick(stand_in, spread):
    from vllm_ddtree.tree.candidates.reference import gumbel

    logits = spread * torch.randn(400, 5000, generator=torch.Generator().manual_seed(0))
    slots, positions = torch.ones(400, dtype=torch.int64), torch.arange(400)
    picks = stand_in["gumbel_sample"](logits, slots, TEMPERATURES, SEEDS, positions, False, False)
    noise = gumbel(SEEDS[1], positions[:, None], torch.arange(5000), False)
    assert torch.equal(picks, (logits + noise).argmax(1))


def test_argmax_takes_the_first_tie_and_ignores_nan(stand_in):
    logits = make_logits(4, torch.bfloat16, tied=True)
    logits[1, 0], logits[2], logits[3, -1] = torch.nan, -torch.inf, 9
    argmax = stand_in["greedy_argmax"]
    assert torch.equal(argmax(logits), argmax.__wrapped__(logits))


@pytest.mark.parametrize(
    ("k", "p", "tied"),
    [
        ([1, 7, 300, VOCAB], None, False),
        ([2, 7, 100, 1000], None, True),
        (None, [0.01, 0.5, 0.95, 1.0], False),
        ([5, 50, VOCAB, 200], [0.9, 0.6, 0.8, 1.0], False),
    ],
)
def test_top_k_and_top_p_keep_vllms_tokens(stand_in, monkeypatch, k, p, tied):
    from vllm.v1.sample.ops import topk_topp_triton

    monkeypatch.setattr(topk_topp_triton, "tl", TypedLoops())
    # The interpreter looks for the real module among a kernel's globals.
    monkeypatch.setattr(topk_topp_triton, "language", tl, raising=False)
    logits = make_logits(4, tied=tied)
    if tied:
        logits[:, 500] = 6  # vLLM's kernel gives up on a row whose k best are all equal
    k, p = k and torch.tensor(k).int(), p and torch.tensor(p)
    apply = stand_in["apply_top_k_top_p_triton"]
    assert torch.equal(apply(logits.clone(), k, p), apply.__wrapped__(logits.clone(), k, p))


@pytest.mark.parametrize("spread", [0.0, 0.1, 1.0, 50.0])
def test_top_k_and_top_p_follow_their_definition_with_ties_to_the_lower_token(stand_in, spread):
    logits = make_logits(6, tied=True).nan_to_num(neginf=-9) * spread
    k = torch.tensor([1, 3, 40, 900, VOCAB, VOCAB]).int()
    p = torch.tensor([0.5, 1.0, 0.73, 0.31, 0.9, 1e-6])
    values, order = logits.double().sort(descending=True, stable=True)
    values[torch.arange(VOCAB) >= k[:, None]] = -torch.inf
    probs = values.softmax(1)
    values[(probs.cumsum(1) - probs >= p[:, None]) & (p[:, None] < 1)] = -torch.inf
    expected = torch.empty_like(values).scatter(1, order, values).float()
    assert torch.equal(stand_in["apply_top_k_top_p_triton"](logits, k, p), expected)


@pytest.mark.parametrize(
    ("dtype", "tied", "fp64"), [(torch.float32, False, False), (torch.bfloat16, True, True)]
)
def test_rejection_sampling_emits_vllms_tokens(stand_in, dtype, tied, fp64):
    counts = torch.tensor([4, 4, 1, 3] + [4] * 8)
    slots, ends = torch.arange(12) % 4, counts.cumsum(0)
    logits = make_logits(int(ends[-1]), dtype, tied, vocab=70)
    logits[::2, 11] = 12
    drafts = logits.argmax(1).roll(1).int()
    drafts[[2, 7, 18]] = torch.tensor([0, -1, -1]).int()
    local = torch.cat([torch.arange(count) for count in counts]).int()
    starts, positions = torch.cat([torch.zeros(1), ends]).int(), 3 * torch.arange(len(logits))
    rows = slots.repeat_interleave(counts)
    args = logits, None, drafts, starts, positions, slots, rows, local, TEMPERATURES, SEEDS, 3, None

    def emitted(function):
        sampled, num_sampled = function(*args, use_fp64=fp64)
        return [row[:count].tolist() for row, count in zip(sampled, num_sampled, strict=True)]

    tokens = emitted(stand_in["rejection_sample"])
    assert tokens == emitted(stand_in["rejection_sample"].__wrapped__)
    assert {1, 2, 4} <= set(map(len, tokens))


def test_ranks_count_ties_and_logprobs_are_normalised(stand_in):
    logits = make_logits(3, torch.bfloat16, tied=True)
    tokens = logits.float().topk(40).indices
    ranks, logprobs = torch.empty(3, dtype=torch.int64), torch.empty(3, 40)
    last, stride = tokens[:, -1].contiguous(), logits.stride(0)
    stand_in["_ranks_kernel"][3,](ranks, logits, stride, last, VOCAB)
    stand_in["_topk_log_softmax_kernel"][3,](logprobs, logits, stride, tokens, 40, 40, VOCAB)
    assert torch.equal(ranks, (logits >= logits.gather(1, last[:, None])).sum(1))
    torch.testing.assert_close(logprobs, logits.float().log_softmax(1).gather(1, tokens))
