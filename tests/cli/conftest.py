import json
from dataclasses import dataclass
from functools import cache

import pytest

from vllm_ddtree.cli.main import main


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def error(self):
        """The one line of a refusal. Progress may come before it."""
        lines = self.err.splitlines()
        assert (self.code, self.out) == (2, "")
        assert lines[-1].startswith("vllm-ddtree: error: ")
        assert "Traceback" not in self.err and "DDTREE_TRACEBACK" not in self.err
        return lines[-1]


@pytest.fixture
def command(capsys):
    def run(*argv):
        code = main([str(word) for word in argv])
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def pair():
    from vllm_ddtree._harness.miniatures import qwen

    return qwen.miniature()


@pytest.fixture(scope="session")
def engine_arguments(pair):
    return {
        "model": str(pair.target),
        "dtype": "float32",
        "max_model_len": 512,
        "kv_cache_memory_bytes": 2**25,
    }


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """The pair of a family of drafters, by its name."""
    from tests.families.drafters import DRAFTERS

    return cache(lambda name: DRAFTERS[name](tmp_path_factory.mktemp("pair")))


@pytest.fixture(scope="session")
def flags_for(miniature):
    def flags(name):
        pair = miniature(name)
        more = json.dumps({"kv_cache_memory_bytes": 2**25} | pair.engine_args)
        return [
            *("--model", pair.target, *(("--drafter", pair.drafter) if pair.drafter else ())),
            *("--dtype", "float32", "--max-model-len", 512, "--engine-args", more),
        ]

    return flags


@pytest.fixture(scope="session")
def no_drafter(engine_flags):
    """For a target that has none of its own."""
    place = engine_flags.index("--drafter")
    return engine_flags[:place] + engine_flags[place + 2 :]
