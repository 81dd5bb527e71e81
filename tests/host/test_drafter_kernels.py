"""The drafters' stand-ins against vLLM's kernels in Triton's interpreter, on ragged batches.

Every buffer begins as noise, so a write to the wrong place and a missing one both show.
"""

from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.host.test_sampling import make_logits

pytestmark = [
    pytest.mark.slow,  # vLLM's speculators take seconds to import
    pytest.mark.skipif(torch.cuda.is_available(), reason="the originals need the interpreter"),
]

MAX_REQS, MAX_TOKENS, MAX_LEN, HIDDEN, NUM_STEPS = 9, 1200, 1150, 267, 4
DTYPES = [torch.float32, torch.bfloat16]
# Slot, rows, rejected rows, sampled tokens and length. Among them are a chunk of a prompt that is
# longer than vLLM's blocks, a request with one row, and two that reach the longest length.
REQUESTS = [
    (4, 5, 4, 1, 40),
    (0, 1100, 0, 0, 1103),
    (7, 5, 0, 5, MAX_LEN),
    (2, 1, 0, 1, 1),
    (8, 5, 2, 3, MAX_LEN - 1),
    (5, 5, 3, 2, 17),
]
NUM_REQS = len(REQUESTS)


def speculator(family):
    return import_module(f"vllm.v1.worker.gpu.spec_decode.{family}.speculator")


def tokens(*shape, dtype=torch.int32):
    return torch.randint(1, 500, shape, dtype=dtype)


def states(*shape, dtype):
    return torch.randn(*shape, HIDDEN + 5).to(dtype)[..., :HIDDEN]


@pytest.fixture
def batch():
    torch.manual_seed(0)
    slots, lens, rejected, sampled, seq_lens = torch.tensor(REQUESTS).int().T.contiguous()
    starts = torch.cat([torch.zeros(1), lens.cumsum(0)]).int()
    positions = torch.cat([torch.arange(end - size, end) for _, size, _, _, end in REQUESTS])
    return SimpleNamespace(
        num_reqs=NUM_REQS,
        num_tokens=len(positions),
        idx_mapping=slots.long(),
        query_start_loc=starts,
        query_start_loc_np=np.array(starts.tolist()),
        seq_lens=seq_lens,
        input_ids=tokens(len(positions)),
        positions=positions,
        num_rejected=rejected,
        num_sampled=sampled,
        last_sampled=tokens(MAX_REQS, 1, dtype=torch.int64),
        next_prefill_tokens=tokens(NUM_STEPS, MAX_REQS),
    )


@pytest.fixture
def buffers(batch):
    return SimpleNamespace(
        input_ids=tokens(MAX_TOKENS),
        positions=tokens(MAX_TOKENS, dtype=torch.int64),
        query_start_loc=tokens(MAX_REQS + 1),
        seq_lens=tokens(MAX_REQS),
        last_rows=tokens(MAX_REQS, dtype=torch.int64),
        sample_positions=tokens(MAX_REQS, dtype=torch.int64),
    )


class Both:
    """Launches vLLM's kernel, undoes it, and launches the stand-in."""

    def __init__(self, stand_in):
        self.stand_in, self.num_changes = stand_in, 0

    def __getitem__(self, grid):
        def launch(*args, **options):
            tensors = [arg for arg in args if torch.is_tensor(arg)]
            before = [tensor.clone() for tensor in tensors]
            self.stand_in.__wrapped__[grid](*args, **options)
            expected = [tensor.clone() for tensor in tensors]
            for tensor, saved in zip(tensors, before, strict=True):
                tensor.copy_(saved)
            self.stand_in[grid](*args, **options)
            for tensor, want in zip(tensors, expected, strict=True):
                assert_equal(tensor, want)
            self.num_changes += not all(map(torch.equal, before, expected))

        return launch


def assert_equal(tensor, want):
    torch.testing.assert_close(tensor, want, rtol=0, atol=0)


@pytest.fixture
def compare(monkeypatch):
    """From now on, compares the launches of these kernels of a module. Each must write."""
    from vllm_ddtree.host import kernels

    by_original = {id(value.__wrapped__): value for value in kernels.stand_ins().values()}
    watched = []

    def watch(module, *names):
        for name in names:
            watched.append(Both(by_original[id(getattr(module, name))]))
            monkeypatch.setattr(module, name, watched[-1])
        return module

    yield watch
    assert watched and all(kernel.num_changes for kernel in watched)


def test_eagle_reads_each_token_beside_the_state_before_it(compare, batch, buffers):
    eagle = compare(speculator("target_dependent_ar"), "_prepare_prefill_inputs_kernel")
    verdicts = batch.num_sampled, batch.num_rejected, batch.last_sampled, batch.next_prefill_tokens
    depth = torch.tensor(3)
    eagle.prepare_prefill_inputs(buffers.last_rows, depth, buffers, batch, *verdicts, MAX_REQS)
    assert buffers.last_rows.tolist() == [0, 1104, 1109, 1110, 1113, 1117, 0, 0, 0]


def test_a_draft_model_reads_the_accepted_tokens_and_the_sampled_one(compare, batch, buffers):
    standalone = compare(speculator("standalone_ar"), "_prepare_prefill_inputs_kernel")
    outputs = buffers.input_ids, buffers.positions, buffers.last_rows
    standalone.prepare_prefill_inputs(
        buffers, batch, batch.last_sampled, batch.num_rejected, *outputs, MAX_REQS, MAX_LEN
    )
    assert buffers.last_rows.tolist() == [1, 1106, 1112, 1114, 1118, 1123, 0, 0, 0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("advances", [True, False])
def test_eagle_feeds_each_draft_to_its_next_pass(compare, batch, buffers, advances, dtype):
    names = "_prepare_decode_inputs_kernel", "_update_draft_inputs_kernel"
    eagle = compare(speculator("target_dependent_ar"), *names)
    buffers.positions[:NUM_REQS] = batch.seq_lens - batch.num_rejected - 1
    drafts, inputs = tokens(MAX_REQS, NUM_STEPS, dtype=torch.int64), states(20, dtype=dtype)
    drafter = SimpleNamespace(
        draft_tokens=drafts,
        input_buffers=buffers,
        sample_src_positions=buffers.sample_positions,
        max_model_len=MAX_LEN,
        max_num_reqs=MAX_REQS,
        advance_draft_positions=advances,
    )
    eagle.TargetDependentARSpeculator._prepare_decode_inputs(
        drafter, batch, batch.num_rejected, NUM_REQS, False, None
    )
    for depth in range(1, NUM_STEPS):
        picks = tokens(NUM_REQS, dtype=torch.int64)
        eagle.update_draft_inputs(
            *(picks, torch.tensor(depth), states(MAX_REQS, dtype=dtype), drafts, inputs, buffers),
            *(buffers.sample_positions, NUM_REQS, torch.tensor(MAX_LEN).int(), NUM_STEPS, advances),
        )
        assert torch.equal(drafts[:NUM_REQS, depth], picks)


@pytest.mark.parametrize(("dtype", "multimodal"), [(torch.float32, True), (torch.bfloat16, False)])
def test_mtp_modules_replay_save_and_shift_their_rows(compare, batch, buffers, dtype, multimodal):
    mtp = compare(
        speculator("multi_module_mtp"),
        "_prepare_input_buffers_kernel",
        "_prepare_input_hidden_states_and_embeddings_kernel",
        "_pad_trailing_draft_slots_kernel",
        "_cache_inputs_kernel",
        "_shift_input_ids_kernel",
        *["_shift_input_embeds_kernel"] * multimodal,
    )

    def embeddings(*shape):
        return states(*shape, dtype=dtype) if multimodal else None

    window = MAX_REQS, NUM_STEPS - 1
    saved_ids, saved_states = tokens(*window, dtype=torch.int64), states(*window, dtype=dtype)
    hidden, embeds, saved_embeds = (
        states(MAX_TOKENS, dtype=dtype),
        embeddings(MAX_TOKENS),
        embeddings(*window),
    )
    num_saved, last_rows = torch.tensor([0, 3, 3, 3, 3, 1, 3, 3, 3]).int(), buffers.last_rows
    buffers.query_start_loc[: NUM_REQS + 1] = batch.query_start_loc
    mtp.prepare_input_buffers(
        *(NUM_REQS, batch, saved_ids, num_saved, batch.num_sampled, batch.num_rejected),
        *(batch.last_sampled, batch.next_prefill_tokens, tokens(*window, dtype=torch.int64)),
        *(buffers, last_rows, MAX_REQS, NUM_STEPS),
    )
    assert (batch.seq_lens - buffers.seq_lens[:NUM_REQS]).tolist() == [3, 0, 0, 0, 1, 1]
    mtp.prepare_input_hidden_states_and_embeddings(
        *(NUM_REQS, 1100, hidden, states(batch.num_tokens, dtype=dtype), saved_states, num_saved),
        *(embeds, saved_embeds, batch, buffers, batch.num_rejected, NUM_STEPS),
    )
    slots = tokens(2, MAX_TOKENS, dtype=torch.int64)
    mtp.pad_trailing_draft_slots(slots, buffers.query_start_loc, last_rows, NUM_REQS)

    padded = torch.cat([batch.idx_mapping, torch.tensor([-1, -1])])
    mtp.cache_inputs(
        *(buffers, embeds, hidden, saved_ids, saved_embeds, saved_states, num_saved, last_rows),
        *(padded, len(padded), NUM_STEPS, multimodal),
    )
    assert num_saved[batch.idx_mapping].tolist() == [3, 3, 3, 1, 3, 3]
    drafts = tokens(len(padded), dtype=torch.int64), embeddings(len(padded))
    mtp.update_draft_inputs(*drafts, buffers, embeds, last_rows, padded, len(padded))


@pytest.mark.parametrize(
    ("samples", "sharded", "fp64"),
    [(False, False, False), (True, False, False), (True, True, True)],
)
def test_a_selector_walks_vllms_chain(compare, samples, sharded, fp64):
    names = ["_selector_walk_kernel", *["_cache_draft_logits_kernel"] * samples]
    dflash2 = compare(speculator("dflash2"), *names)
    torch.manual_seed(0)
    top_k, slots = 5, torch.tensor([3, 0, -1, 2, 1]).int().repeat_interleave(NUM_STEPS)
    sampler = dflash2.CandidateSampler(5, NUM_STEPS, top_k, torch.device("cpu"))
    sampler.scores.normal_()
    kept = SimpleNamespace(
        values=torch.full((4, NUM_STEPS, 12), -torch.inf),
        row_mapping=torch.tensor([1, -1, 0, 2]).int() if sharded else None,
    )
    temperature, seeds = torch.tensor([0.0, 1.0, 0.6, 1.7]), torch.tensor([3, -(2**62), 2**40, 0])
    drafts, num_upsets = tokens(5, NUM_STEPS, dtype=torch.int64), 0
    for _ in range(3):  # each step takes back the candidates of the one before
        candidates = torch.rand(5, NUM_STEPS, 12).argsort()[..., :top_k]
        edges = torch.randn(5, NUM_STEPS, top_k, top_k).round()
        positions = tokens(5 * NUM_STEPS, dtype=torch.int64)
        sampler.sample(
            *(candidates, edges, 5, positions, slots, temperature, seeds, drafts),
            *(kept if samples else None, fp64),
        )
        best = candidates.gather(2, sampler.scores.argmax(2, keepdim=True))[..., 0]
        num_upsets += int((drafts != best)[[0, 1, 3, 4]].sum())
    assert (num_upsets > 0) == samples


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("k", [1, 16, 512, 1031])
def test_candidates_are_the_best_tokens_with_ties_to_the_lower(dtype, k):
    from vllm_ddtree.host.selector import top_k

    logits = make_logits(5, dtype, tied=dtype != torch.float32)
    logits[1], logits[2], logits[3, 3:] = 0, torch.arange(logits.shape[1]), -torch.inf
    values, order = logits.sort(descending=True, stable=True)
    assert_equal(top_k(None, logits, k), (values[:, :k], order[:, :k]))
    assert_equal(values[:, :k], logits.topk(k).values)


def run_both(name, args, written):
    """What a launcher's stand-in and its original leave in the argument `written`."""
    from vllm_ddtree.host import kernels

    stand_in = kernels.stand_ins()[f"vllm.v1.worker.gpu.spec_decode.xpress.kernels.{name}"]
    results = []
    for launcher in (stand_in, stand_in.__wrapped__):
        copies = [arg.clone() for arg in args]
        launcher(*copies)
        assert not torch.equal(copies[written], args[written])
        results.append(copies[written])
    return results


def test_xpress_mixes_vllms_latents():
    torch.manual_seed(0)
    size, rank, width = 11, 32, 128
    block, before_root = tokens(3, size, dtype=torch.int64), tokens(3, dtype=torch.int64)
    shapes = [(3, size, rank), (3, size - 1, rank), (500, rank), (rank, rank), (size, size, rank)]
    shapes += [(rank, width), (rank, width), (width, rank)]
    floats = [0.2 * torch.randn(shape) for shape in shapes]
    torch.testing.assert_close(*run_both("xpress_latent_pass", [block, before_root, *floats], 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_xpress_picks_vllms_tokens_and_the_first_of_a_tie(dtype):
    torch.manual_seed(0)
    block = tokens(3, 5, dtype=torch.int64)
    logits, bias = torch.randn(2, 12, 4500).round().clamp(max=2).to(dtype)
    scratch = torch.zeros(12, 2), torch.zeros(12, 2, dtype=torch.int64)
    assert_equal(*run_both("fused_add_argmax_to_blk", [logits, bias, *scratch, block], 4))
    few = [x[:, :37].reshape(3, 4, 37) for x in (logits, bias, tokens(12, 37, dtype=torch.int64))]
    assert_equal(*run_both("fused_topc_argmax_to_blk", [*few, block], 3))


def test_kernels_that_share_a_name_each_get_their_own_stand_in(monkeypatch):
    from vllm.v1.worker.gpu import input_batch

    from vllm_ddtree.host import kernels

    name = "_prepare_prefill_inputs_kernel"
    owners = input_batch, speculator("target_dependent_ar"), speculator("standalone_ar")
    originals = [getattr(owner, name) for owner in owners]
    importers = {f"vllm.{i}": SimpleNamespace(**{name: k}) for i, k in enumerate(originals)}
    kernels.stand_ins()
    monkeypatch.setattr(kernels, "sys", SimpleNamespace(modules=importers))
    kernels.install("cpp")
    assert [getattr(module, name).__wrapped__ for module in importers.values()] == originals
