"""Each kind of adapter under tensor parallelism gives the trees that it gives on one rank."""

import pytest

from tests.engines import Engine, assert_same, assert_side_branches_accepted
from tests.families.drafters import DRAFTERS
from vllm_ddtree._harness.miniatures import qwen

pytestmark = [pytest.mark.slow, pytest.mark.distributed]

PROMPTS = qwen.prompts([12, 30])
PARAMS = [{"max_tokens": 20}, {"max_tokens": 20, "temperature": 0.9, "seed": 2}]
# torch's rendezvous would ask DNS for the name of a loopback address.
LOOPBACK = {"RES_OPTIONS": "attempts:0", "GLOO_SOCKET_IFNAME": "lo"}


def trees(answers):
    return [[(step["tokens"], step["parents"]) for step in answer.steps] for answer in answers]


@pytest.mark.parametrize("name", ["dflash2", "dspark-d2t", "eagle3", "draft-model", "mtp"])
def test_two_ranks_grow_the_trees_of_one(name, tmp_path):
    pair, answers = DRAFTERS[name](tmp_path), []
    for num_ranks in (1, 2):
        arguments = pair.engine_args | {"tensor_parallel_size": num_ranks, "env": LOOPBACK}
        with Engine(pair.target, pair.tree_config(), **arguments) as engine:
            answers.append(engine.generate(PROMPTS, PARAMS))
    assert_same(*answers)
    assert trees(answers[0]) == trees(answers[1])
    assert_side_branches_accepted(answers[1])
