"""Recording an engine, replaying that through the scorer, and fitting its weights."""

import json
import random

import pytest
import torch

from benchmarks.scorer import __main__ as command
from benchmarks.scorer import examples
from benchmarks.scorer.fitting import judge
from vllm_ddtree._harness.miniatures import qwen
from vllm_ddtree.tree import DraftTree, scorer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder, pair, rng = tmp_path_factory.mktemp("scorer"), qwen.miniature(), random.Random(0)
    texts = ("".join(rng.choices("abcdefgh ", k=9)) for _ in range(9))
    (folder / "train-a.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in texts))
    models = ["--target", pair.target, "--drafter", pair.drafter, "--max-tokens", 40]
    command.main(list(map(str, ["record", folder, folder / "one.pt", *models])))
    return folder / "one.pt"


def test_a_replay_grows_the_trees_that_the_engine_verified(recording):
    tree, weights = DraftTree.empty(1, 15, "cpu"), scorer.load_weights("cpu")
    batch, limits = (torch.tensor([0]), torch.tensor([False])), {"max_depth": 15, "size": 15}
    for request in command.read_recording(recording):
        verified = {e["length"]: e["tree"][0] for e in request["events"] if "tree" in e}
        steps = 0
        for edges, memory, texts, _ in examples.roots(request, examples.as_recorded):
            scorer.grow_scored_tree(
                tree, edges, memory, texts, weights, *batch, **limits, backend="cpp"
            )
            if (length := int(texts.lengths)) in verified:
                assert torch.equal(tree.tokens[0], verified[length])
                steps += 1
        assert steps > 3


def test_a_fit_predicts_the_requests_that_it_left_out(recording, capsys):
    output = recording.with_name("weights.json")
    command.main(["fit", str(recording), "--epochs", "40", "--output", str(output)])
    assert "| one | True |" in capsys.readouterr().out
    weights = torch.tensor(json.loads(output.read_text())["weights"])
    assert weights.shape == scorer.load_weights("cpu").shape
    held = command.read_recording(recording)[::4]
    found = examples.Examples.join(
        [e for one in held for e in examples.examples_of(one, examples.as_recorded)]
    )
    loss, right, said = judge(weights, found)
    assert loss < 0.9 * judge(0 * weights, found)[0] and abs(right - said) < 0.15
