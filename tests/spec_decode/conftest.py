"""One plain and one tree engine over the miniature Qwen3, shared by this folder's tests."""

import pytest

from tests.engines import Engine, ddtree
from tests.scripted import follow_script, write_script
from vllm_ddtree._harness.miniatures import qwen

# The markers are made of the miniature's likely tokens, so that it thinks, and are several long.
THINKING = {"reasoning_start_str": "et", "reasoning_end_str": " te"}


def _engine(spec):
    from vllm.config import ReasoningConfig

    return Engine(
        qwen.miniature().target,
        spec,
        max_num_seqs=32,
        reasoning_config=ReasoningConfig(**THINKING),
        logits_processors=["tests.spec_decode.no_repeats:NoRepeats"],
    )


@pytest.fixture(scope="package")
def plain():
    with _engine(None) as engine:
        yield engine


@pytest.fixture(scope="package")
def _script_path(tmp_path_factory):
    return tmp_path_factory.mktemp("script") / "script.json"


@pytest.fixture(scope="package")
def trees(_script_path):
    with _engine(ddtree(qwen.miniature().drafter)) as engine:
        engine.call(lambda llm, path: follow_script(path), _script_path)
        yield engine


@pytest.fixture
def plant(_script_path):
    """`plant(prompts, answers)` makes `trees` draft those answers, on late branches."""

    def plant(prompts, answers, depth=5):
        texts = [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]
        write_script(_script_path, texts, depth)

    yield plant
    _script_path.unlink(missing_ok=True)
