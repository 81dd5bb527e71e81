"""Every back end against the plain recurrence. tests/families holds that to transformers."""

import pytest
import torch

from tests.trees import device_for
from vllm_ddtree._harness.recurrent_cases import PUBLISHED, RecurrentCase, bushy, recurrence
from vllm_ddtree.ops.recurrent import Recurrence, Rule, StateTable, verify

# No size is a whole number of vectors or tiles.
SHAPES = {
    "gdn": recurrence(Rule.DELTA, 2, 4, 40, 20),
    "gdn-negative-eigenvalues": recurrence(Rule.DELTA, 1, 2, 16, 72, beta_scale=2.0),
    "kda": recurrence(Rule.DELTA, 1, 1, 36, 20, decay_size=36),
    "kda-with-floor": recurrence(Rule.DELTA, 2, 2, 16, 16, decay_size=16, decay_floor=-5.0),
    "mamba2": recurrence(Rule.SSM, 2, 4, 20, 12),
    "convolution": Recurrence(Rule.NONE, 530, 3),
}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
each_kernel = pytest.mark.parametrize("backend", ["cpp", "triton"])
STAR = [-1, 0, 0, 0, 0]


def check(backend, shape, trees, change=lambda case: None, **settings):
    ours = RecurrentCase(shape, trees, device=device_for(backend), **settings)
    expected = RecurrentCase(shape, trees, **settings)
    change(ours), change(expected)
    for step in (RecurrentCase.verify, RecurrentCase.commit):
        step(ours, backend), step(expected, "torch")
        ours.assert_close(expected)
    assert not ours.out.isnan().any()


@each_kernel
@each_shape
def test_trees_of_any_form_in_a_padded_batch(backend, shape):
    check(backend, shape, [bushy(35), STAR, [-1], []], num_layers=2 if backend == "cpp" else 1)


@each_kernel
@pytest.mark.parametrize("shape", ["gdn", "mamba2", "convolution"])
def test_a_path_that_ends_before_on_or_after_a_block_boundary(backend, shape):
    """Each tree has rows in two blocks or three. The last path completes two."""
    trees = [[-1, 0, 0, 0], [-1, 0, 0, 0], [-1, 0, 0, 2], bushy(7, reach=1)]
    check(backend, SHAPES[shape], trees, num_before=[5, 6, 6, 3], block_size=4, num_layers=2)


@each_kernel
@pytest.mark.parametrize("shape", ["gdn", "kda", "mamba2"])
@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.bfloat16, torch.float32), (torch.float16, torch.float16)]
)
def test_narrow_types_and_windows_with_channels_first(backend, shape, dtype, state_dtype):
    types = {"dtype": dtype, "state_dtype": state_dtype}
    check(backend, SHAPES[shape], [bushy(6)], channels_first=True, **types)


@each_kernel
def test_a_deep_chain_of_nearly_equal_keys_stays_accurate(backend):
    """Context lookup drafts such chains. They defeat an inverse by repeated squaring."""

    def repeat(case):
        case.inputs.x[:] = case.inputs.x[0] + 0.01 * case.inputs.x
        case.inputs.beta[:] = 6

    check(backend, SHAPES["gdn-negative-eigenvalues"], [bushy(66, reach=1)], repeat, max_path=2)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_shapes_on_the_host(name):
    shape = PUBLISHED[name]
    check("cpp", shape, [bushy(16), STAR], num_before=[1022, 3], dtype=torch.bfloat16)
    ours, expected = (RecurrentCase(shape, [[-1], [-1, 0, 1]], num_before=[4, 0]) for _ in range(2))
    ours.advance("cpp"), expected.advance("torch")
    ours.assert_close(expected)


@each_kernel
def test_a_dummy_run_with_stale_parents_stays_within_its_request(backend):
    case = RecurrentCase(SHAPES["gdn"], [STAR, STAR], device=device_for(backend))
    case.parent_rows[5:] = torch.tensor([4, -1, 0, 4, 2])
    case.verify(backend)
    expected = RecurrentCase(SHAPES["gdn"], [STAR, STAR])
    expected.verify("torch")
    case.assert_close(expected)


@each_shape
def test_prompts_and_chains_advance_as_in_vllm(shape):
    """A new prompt, a later chunk, a plain token after a chain, and a chain after a chain."""
    rows, accepted, drafts = [20, 9, 1, 4, 0], [1, 1, 3, 2, 1], [-1, -1, 0, 3, -1]
    cases = []
    for backend in ("cpp", "torch"):
        chains = [bushy(count, reach=1) for count in rows]
        case = RecurrentCase(shape, chains, num_before=[0, 7, 7, 7, 0])
        case.batch.block_table = torch.arange(1, 26).int().view(5, 5)
        (layer,) = case.layers
        torch.manual_seed(0)
        layer.windows = torch.randn(26, *layer.windows.shape[1:])
        layer.windows[1] = torch.nan  # the new prompt's block
        if layer.states is not None:
            layer.states = torch.randn(26, *layer.states.shape[1:])
            layer.states[1] = torch.nan
        case.advance(backend, torch.tensor(accepted).int(), torch.tensor(drafts).int())
        cases.append(case)
    cases[0].assert_close(cases[1])
    assert not cases[0].out.isnan().any()


@each_shape
def test_the_reference_gives_each_node_what_its_path_alone_would(shape):
    tree = RecurrentCase(shape, [bushy(12)])
    path = tree.source_rows[: tree.num_sampled[0]].long()
    assert 2 < len(path) < 12
    chain = RecurrentCase(shape, [bushy(12)])
    chain.inputs = chain.inputs.take(path)
    chain.batch.query_start_loc[1] = len(path)
    tree.verify("torch"), tree.commit("torch"), chain.advance("torch")
    assert torch.equal(chain.out[0, : len(path)], tree.out[0, path])
    chain.out, chain.records = tree.out, tree.records
    chain.assert_close(tree)


def test_more_rows_than_the_records_hold_are_refused():
    case = RecurrentCase(SHAPES["gdn"], [STAR])
    given = case.layers[0], case.inputs, case.out[0], case.records[0, :4], case.batch
    with pytest.raises(ValueError, match="5 rows of trees, but the records hold 4"):
        verify(*given, case.parent_rows, case.ancestors, backend="cpp")


def test_layers_that_differ_cannot_share_a_launch():
    cases = [RecurrentCase(SHAPES["gdn"], [STAR], state_dtype=t) for t in (torch.half, torch.float)]
    with pytest.raises(ValueError, match="same shapes, types and strides"):
        StateTable([case.layers[0] for case in cases], [None] * 2, [None] * 2, 16)
