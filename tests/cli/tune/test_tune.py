import json
import shlex
from dataclasses import replace

import pytest

from vllm_ddtree.cli import display
from vllm_ddtree.cli.engines import driver
from vllm_ddtree.cli.engines.local import Engine
from vllm_ddtree.cli.engines.variants import fixed_with_lookup, speculative_config
from vllm_ddtree.cli.engines.workload import Workload
from vllm_ddtree.cli.prompts.builtin import PROMPTS
from vllm_ddtree.cli.tune import driver as tune_driver
from vllm_ddtree.cli.tune import replay, view
from vllm_ddtree.cli.tune.replay import Forecast
from vllm_ddtree.config import parse_options
from vllm_ddtree.tree.budget import ladder


def test_a_path_follows_parents_and_ends_with_the_answer():
    tokens, parents = [5, 6, 7, 7, 8, -1], [0, 0, 1, 2, 4, 0]
    assert replay.accepted_path(tokens, parents, [6, 7, 8, 9]) == [2, 4, 5]
    assert replay.accepted_path(tokens, parents, [6, 7]) == [2, 4]
    assert replay.accepted_path(tokens, parents, [7, 7]) == []


def test_each_budget_starts_its_steps_where_it_would_have():
    paths = [[1, 3], [], [1, 2, 3], [], [], []]
    # The wider tree jumps over the position that has the good tree.
    assert [replay.count_steps(paths, budget) for budget in (0, 1, 2, 3)] == [6, 4, 3, 4]
    assert replay.acceptance([paths, []], 2) == 2


def test_the_best_budget_is_a_timed_one():
    forecast = Forecast([1, 1.5, 2.5, 2.6, 2.7], {0: 10, 1: 11, 3: 13, 4: 20}, concurrency=2)
    assert forecast.cost(2) == 12
    assert forecast.speed(2) > forecast.speed(3) == pytest.approx(400)
    assert forecast.best == 3


@pytest.mark.parametrize(
    ("acceptance", "concurrency", "reason"),
    [
        ([1, 1.01, 1.02], 1, "the drafter is rarely right"),
        ([1, 1.5, 2], 1, "gives 2.00 tokens but costs 2.00 times"),
        ([1, 1.5, 2], 32, "lower concurrency"),
    ],
)
def test_it_says_why_speculation_will_not_pay(acceptance, concurrency, reason):
    forecast = Forecast(acceptance, {0: 10, 1: 16, 2: 20}, concurrency)
    assert forecast.best is None
    assert reason in view.verdict(forecast)


def test_the_printed_config_can_be_pasted_into_a_shell(capsys):
    forecast = Forecast([1, 2, 2.1], {0: 10, 1: 11, 2: 20}, 1)
    config = speculative_config("no-lookup", forecast.best, "/Ann's [bold] drafters/" + "x" * 200)
    view.show(display.output(), "title", forecast, config, limit=2)
    flag, text = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert (flag, json.loads(text)) == ("--speculative-config", config)
    assert not parse_options(config["speculator_options"], 1).context_lookup


@pytest.mark.slow
def test_a_replay_predicts_a_narrower_engine(pair, engine_arguments):
    wide = speculative_config("ddtree", 31, str(pair.drafter))
    narrow = fixed_with_lookup(5, str(pair.drafter))
    # Small steps cut the prefills into chunks.
    arguments = engine_arguments | {"max_num_batched_tokens": 96, "max_num_seqs": 3}
    with (
        Engine("wide", arguments | {"speculative_config": wide}) as recorder,
        Engine("narrow", arguments | {"speculative_config": narrow}) as real,
    ):
        for temperature in (0, 1):
            workload = Workload(PROMPTS[:4], 1, temperature, max_tokens=40)
            answers = recorder.call(tune_driver.record, replace(workload, concurrency=3))
            measured = real.call(driver.run, workload).acceptance
            assert replay.acceptance(answers, 5) == pytest.approx(measured, rel=0.01)
            assert 1.2 < measured < replay.acceptance(answers, 31) / 1.03


@pytest.mark.slow
def test_the_command_reports_every_budget(command, engine_flags, tmp_path):
    flags = "--max-budget 7 --concurrency 2 --num-prompts 3 --max-tokens 32 --json"
    report = command("tune", *flags.split(), "--plot", tmp_path / "a.svg", *engine_flags).json()
    budgets = report["budgets"]
    assert [row["budget"] for row in budgets] == list(range(8))
    assert [row["budget"] for row in budgets if row["is_timed"]] == ladder(7)
    assert 1 == budgets[0]["acceptance"] < budgets[1]["acceptance"] < budgets[7]["acceptance"]
    assert (report["speculative_config"] is None) == ("will not pay" in report["verdict"])
    assert "tokens a step" in (tmp_path / "a.svg").read_text()
