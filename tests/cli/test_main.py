import os
import subprocess
import sys

import pytest

from vllm_ddtree.cli import options
from vllm_ddtree.cli.engines import machine, variants
from vllm_ddtree.cli.main import COMMANDS
from vllm_ddtree.plugin import PLATFORM_VARIABLE

HELP = """
import sys
from vllm_ddtree.cli.main import COMMANDS, main
for argv in [[], *([name] for name in COMMANDS)]:
    try:
        main([*argv, "--help"])
    except SystemExit as exit:
        assert exit.code == 0
assert not {"torch", "vllm", "matplotlib", "numpy"} & set(sys.modules)
"""


def test_help_imports_nothing_heavy():
    shown = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert all(f"usage: vllm-ddtree {name}" in shown.stdout for name in COMMANDS)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("benhc", "invalid choice: 'benhc'"),
        ("demo --budget 0", "--budget: expected a whole number above 0"),
        ("demo --budget 999", "at most 512 nodes"),
        ("demo --model some/model", "pass --drafter"),
        ("demo --drafter ./nowhere", "no such folder"),
        ("demo --engine-args [1]", "expected an object"),
        ('demo --engine-args {"speculative-config":{}}', "cannot hold speculative_config"),
        ("bench --temperature nan", "from 0 to 2"),
        ("bench --prompts nowhere.csv", "cannot read nowhere.csv: No such file"),
        ("bench --field ask", "pass --prompts too"),
        ("bench --variants fixed", "there is no variant 'fixed'"),
        ("bench --variants a={", "not JSON"),
        ("bench --variants dflash dflash-3", "dflash-3 twice"),
        ("bench --save nowhere/a.json", "there is no folder nowhere"),
        ("bench --plot a.txt", "must end in one of .png"),
        ("bench --url 127.0.0.1:1 --drafter a", "--drafter has no effect"),
        ("bench --url 127.0.0.1:port", "write it as http://HOST:PORT"),
        ("tune --max-budget 999", "at most 512 nodes"),
    ],
)
def test_a_mistake_is_one_line_before_anything_loads(command, line, message):
    outcome = command(*line.split())
    assert message in outcome.error()
    assert outcome.err.count("\n") == 1


def test_a_wrong_platform_is_refused(command, monkeypatch):
    monkeypatch.setenv(PLATFORM_VARIABLE, "gpu")
    assert "set it to 'cpu'" in command("demo").error()


def test_an_unforeseen_error_has_no_traceback(command, monkeypatch):
    monkeypatch.setattr(options, "models", lambda args: 1 / 0)
    outcome = command("demo")
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert "ZeroDivisionError" in outcome.err


@pytest.mark.parametrize(("has_gpu", "chosen"), [(False, "cpu"), (True, "")])
def test_the_host_is_picked_only_without_a_gpu(monkeypatch, capsys, has_gpu, chosen):
    monkeypatch.setenv(PLATFORM_VARIABLE, "")
    monkeypatch.setattr(machine, "has_gpu", lambda: has_gpu)
    machine.choose_platform()
    assert os.environ[PLATFORM_VARIABLE] == chosen
    assert ("No GPU found" in capsys.readouterr().err) != has_gpu


def test_dflash_is_tried_at_lengths_up_to_its_drafters_depth():
    family = variants.expand("DFlash", options.DEMO_DRAFTER)
    assert [v.speculative_config["num_speculative_tokens"] for v in family] == [1, 3, 7]
    assert {v.family for v in family} == {"dflash"}


def test_a_variant_may_have_its_own_drafter():
    (other,) = variants.expand('other={"model": "b"}', "a")
    assert other.speculative_config == {"method": "ddtree", "model": "b"}
