import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_ddtree.cli.demo import command as demo
from vllm_ddtree.plugin import PLATFORM_VARIABLE

pytestmark = pytest.mark.slow


def test_the_installed_command_on_the_real_model():
    chosen_by_tests = (PLATFORM_VARIABLE, "TRITON_INTERPRET")
    environment = {name: v for name, v in os.environ.items() if name not in chosen_by_tests}
    argv = [Path(sys.executable).with_name("vllm-ddtree"), "demo", "--max-tokens", "48"]
    shown = subprocess.run(argv, env=environment, capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert "INFO" not in shown.stdout + shown.stderr

    counts = dict(re.findall(r"■ ([a-z ]+?) +(\d+) tokens", shown.stdout))
    assert sum(map(int, counts.values())) == 48
    assert all(int(counts[origin]) for origin in ("spine", "side branch", "bonus"))
    assert re.search(r"── .* ✓  side branch", shown.stdout)
    steps = dict(re.findall(r"(plain vLLM|DDTree) +48 +(\d+)", shown.stdout))
    assert int(steps["plain vLLM"]) == 48 > 1.5 * int(steps["DDTree"])
    assert "Same text" in shown.stdout or "a near tie" in shown.stdout


def test_a_difference_that_rounding_cannot_explain_fails(command, engine_flags, monkeypatch):
    race = demo._race

    def spoiled_race(engines, workload):
        plain, trees = race(engines, workload)
        trees.replies[0].tokens[5] ^= 1
        return plain, trees

    monkeypatch.setattr(demo, "_race", spoiled_race)
    outcome = command("demo", "[bold]Hi", "there", "--max-tokens", 12, *engine_flags)
    text = " ".join(outcome.out.split())
    assert outcome.code == 1, outcome.err
    assert "[bold]Hi there" in text
    assert "the same up to token 6" in text and "more than rounding explains" in text


def test_a_target_alone_drafts_with_its_mtp_head(command, flags_for):
    outcome = command("demo", "Hi", "--max-tokens", 24, *flags_for("mtp"))
    assert outcome.code == 0, outcome.err
    assert "drafter: MTP" in outcome.out and "Same text" in outcome.out
    assert int(re.search(r"■ spine +(\d+) tokens", outcome.out)[1]) > 0


@pytest.mark.extended
def test_with_no_drafter_the_legend_counts_every_token(command, no_drafter):
    outcome = command("demo", "Hi", "--max-tokens", 32, "--drafter", "none", *no_drafter)
    assert outcome.code == 0, outcome.err
    assert "drafter: none" in outcome.out and "Same text" in outcome.out
    counts = [int(count) for count in re.findall(r"■ [a-z ]+? +(\d+) tokens", outcome.out)]
    assert sum(counts) == 32 > counts[-1]
