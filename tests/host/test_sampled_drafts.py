"""Sampled drafts and their verification against vLLM's kernels, run in Triton's interpreter."""

from types import SimpleNamespace

import pytest
import torch
import triton.language as tl

from tests.host.test_sampling import SEEDS, TEMPERATURES, VOCAB, make_logits

pytestmark = [
    pytest.mark.slow,  # vLLM's samplers take seconds to import
    pytest.mark.skipif(torch.cuda.is_available(), reason="the originals need the interpreter"),
]

PLANES = torch.tensor([1, -1, 0, 2]).int()  # of each slot, when the ranks share out the requests


def stand_in(name):
    """Without its way back to the original, so that it cannot pass by taking it."""
    from vllm_ddtree.host import kernels

    found = kernels.stand_ins()[f"vllm.v1.worker.gpu.{name}"]
    return lambda *args, **options: found.func(None, *args, **options), found.__wrapped__


@pytest.mark.parametrize(
    ("dtype", "one_depth", "biased", "planes", "fp64"),
    [
        (torch.float32, False, False, None, False),
        (torch.float32, True, True, PLANES, True),
        (torch.float16, False, True, None, False),
    ],
)
def test_a_draft_is_vllms_and_its_logits_are_kept(dtype, one_depth, biased, planes, fp64):
    num_rows = 5 if one_depth else 15
    logits, rows = make_logits(num_rows, dtype), torch.arange(num_rows)
    args = logits, rows % 5 - 1, TEMPERATURES, SEEDS, 37 * rows
    options = {
        "apply_temperature": True,
        "is_drafting": True,
        "logits_cache_col": torch.tensor(2) if one_depth else (rows // 5).int(),
        "logits_cache_row_mapping": planes,
        "bias": logits.flip(1).nan_to_num(neginf=0) / 3 if biased else None,
        "use_fp64": fp64,
    }
    ours, theirs = stand_in("sample.gumbel.gumbel_sample")
    kept, expected = torch.ones(2, 4, 3, VOCAB + 2, dtype=dtype)
    picks = ours(*args, logits_cache=kept, **options)
    assert torch.equal(picks, theirs(*args, logits_cache=expected, **options))
    assert torch.equal(kept, expected)
    assert (picks != logits.argmax(1)).any() and (kept != 1).any()


@pytest.mark.parametrize(
    ("dtype", "planes", "padding", "fp64"),
    [(torch.float32, None, 0, False), (torch.bfloat16, PLANES, 3, True)],
)
def test_verification_emits_vllms_tokens(monkeypatch, dtype, planes, padding, fp64):
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

    # The interpreter has no device library.
    log1p = SimpleNamespace(log1p=lambda x: tl.log(1 + x.to(tl.float64)).to(tl.float32))
    monkeypatch.setattr(rejection_sampler_utils, "tldevice", log1p)
    torch.manual_seed(0)
    counts = torch.tensor([4, 4, 1, 3] + [4] * 20)
    slots, ends = torch.arange(len(counts)) % 4, counts.cumsum(0)
    rows, local = slots.repeat_interleave(counts), torch.cat(list(map(torch.arange, counts)))
    kept = SimpleNamespace(values=make_logits(16, dtype, vocab=70).unflatten(0, (4, 4)))
    kept.row_mapping = planes
    guesses = kept.values[rows if planes is None else planes[rows].clamp(min=0), local].float()
    guesses /= TEMPERATURES[rows, None].clamp(min=0.05)
    drafts = guesses.softmax(1).multinomial(1)[:, 0].roll(1).int()
    drafts[[7, 18]] = -1
    logits = guesses.nan_to_num(neginf=0) + torch.randn(guesses.shape)
    logits[torch.rand(logits.shape) < 0.1] = -torch.inf
    logits = torch.nn.functional.pad(logits, (0, padding), value=99).to(dtype)
    starts, positions = torch.cat([torch.zeros(1), ends]).int(), 3 * torch.arange(len(logits))
    args = logits, kept, drafts, starts, positions, slots, rows, local.int(), TEMPERATURES, SEEDS

    def emitted(function):
        sampled, num_sampled = function(*args, 3, None, use_fp64=fp64)
        return [row[:count].tolist() for row, count in zip(sampled, num_sampled, strict=True)]

    tokens, expected = map(
        emitted, stand_in("spec_decode.rejection_sampler_utils.rejection_sample")
    )
    assert tokens == expected
    assert {len(row) for row, slot in zip(tokens, slots, strict=True) if slot} == {1, 2, 3, 4}
