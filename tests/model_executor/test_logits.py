"""The miniature K2.6 on the host platform, against transformers."""

import pytest
import torch

from tests.distributed.scenario import ENGINE, prompt
from vllm_ddtree._harness.child import in_child
from vllm_ddtree._harness.miniatures.kimi import MINIATURE, miniature

pytestmark = pytest.mark.slow


def answers(kimi, trees):
    from vllm import LLM, SamplingParams

    spec = {"method": "ddtree", "model": str(kimi.drafter), "num_speculative_tokens": 7}
    llm = LLM(
        str(kimi.target),
        speculative_config=spec if trees else None,
        language_model_only=True,
        logprobs_mode="raw_logits",
        max_logprobs=-1,
        **ENGINE,
    )
    params = SamplingParams(temperature=0, max_tokens=10, logprobs=-1)
    # Three chunks that reach well into YaRN's range, a neighbour, and then a prefix-cache hit.
    outputs = llm.generate([prompt(107), prompt(3)], params)
    outputs += llm.generate([prompt(107)[:70] + prompt(20)], params)
    assert outputs[-1].num_cached_tokens >= 48
    return [
        (
            [*output.prompt_token_ids, *output.outputs[0].token_ids],
            [
                [row[t].logprob for t in range(MINIATURE.vocab)]
                for row in output.outputs[0].logprobs
            ],
        )
        for output in outputs
    ]


@pytest.mark.parametrize(
    ("int4", "trees"), [(True, True), (False, False)], ids=["int4-ddtree", "unquantized-plain"]
)
def test_logits_are_those_of_transformers(int4, trees):
    kimi = miniature(int4)
    oracle = kimi.oracle()
    for tokens, logits in in_child(answers, kimi, trees):
        expected = oracle(torch.tensor([tokens[:-1]])).logits[0, -10:]
        torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=0)
