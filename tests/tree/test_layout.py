import pytest
import torch

from tests.trees import device_for, draft_tree, each_backend, ints, path_to, random_tree, starts
from vllm_ddtree.tree import lay_out

STALE = 77


def run(backend, trees, budget, requests, spare_rows=0):
    """A request is (slot, rows, logits). Returns each row's (token, position, mask, parent row)."""
    device = device_for(backend)
    slots, lengths, num_logits = zip(*requests, strict=True)
    num_tokens = sum(lengths) + spare_rows
    input_ids, parent_rows = (ints([STALE] * num_tokens, device) for _ in range(2))
    positions = 2**33 + torch.arange(num_tokens, device=device)
    ancestors = ints([[STALE] * (budget // 32 + 1)] * num_tokens, device)
    batch = (ints(slots, device), starts(lengths, device), starts(num_logits, device))
    outputs = (input_ids, positions, ancestors, parent_rows)
    lay_out(draft_tree(trees, budget, device), *batch, *outputs, backend=backend)
    masks = [int.from_bytes(words.tobytes(), "little") for words in ancestors.cpu().numpy()]
    columns = (input_ids.tolist(), (positions - 2**33).tolist(), masks, parent_rows.tolist())
    return list(zip(*columns, strict=True))


@each_backend
@pytest.mark.parametrize("budget", [1, 7, 31, 32, 70])
def test_a_mixed_batch(backend, budget):
    trees = [random_tree(budget, 0), random_tree(budget // 2, 1), random_tree(budget, 2, reach=1)]
    full, cut = budget + 1, budget // 3 + 2
    requests = [
        (2, full, full),
        (0, full + 5, 1),  # a prefill
        (-1, 2, 2),  # padding
        (1, full, full),  # more rows than nodes
        (0, 1, 1),  # no draft
        (0, 2, 0),  # a prefill chunk
        (0, cut, cut),  # more nodes than rows
        (-1, 0, 0),
    ]
    rows = run(backend, trees, budget, requests, spare_rows=3)

    stale_mask = sum(STALE << 32 * word for word in range(budget // 32 + 1))
    expected = [(STALE, row, stale_mask, STALE) for row in range(len(rows))]
    root = 0
    for slot, length, num_logits in requests:
        for node in range(min(length, full) if slot >= 0 else 0):
            token, path = STALE, range(node + 1)
            if num_logits > 1 and node:
                nodes = trees[slot] + [(0, 0)] * budget
                token, path = nodes[node - 1][0], path_to(nodes, node)
            mask, parent_row = sum(1 << above for above in path), root + path[-2] if node else -1
            expected[root + node] = (token, root + len(path) - 1, mask, parent_row)
        root += length
    assert rows == expected


@each_backend
@pytest.mark.parametrize("budget", [12, 512])
def test_masks_and_positions_agree_with_xformers(backend, budget):
    xformers = pytest.importorskip("xformers.ops.tree_attention")
    nodes = random_tree(budget, reach=budget // 3)
    # xformers names a node by each ancestor's rank among its siblings, and sorts by depth.
    names = [()]
    for index, (_, parent, _) in enumerate(nodes):
        names.append((*names[parent], sum(node[1] == parent for node in nodes[:index])))
    order = sorted(range(budget + 1), key=lambda node: (len(names[node]), names[node]))
    oracle = xformers.TreeAttnMetadata.from_tree_choices([names[node] for node in order[1:]])

    rows = run(backend, [nodes], budget, [(0, budget + 1, budget + 1)])
    assert [rows[node][1] for node in order] == oracle.tree_seq_position_ids.tolist()
    sees = [[bool(rows[node][2] >> other & 1) for other in order] for node in order]
    assert sees == (oracle.attention_bias == 0).tolist()


def test_too_few_ancestor_words_are_refused():
    batch, rows = (ints([0]), starts([1]), starts([1])), ints([0])
    with pytest.raises(ValueError, match="a budget of 32 needs 2"):
        lay_out(draft_tree([[]], 32), *batch, rows, rows.long(), rows[None], rows, backend="torch")
