import json
import shlex
from dataclasses import replace

import pytest

from vllm_ddtree.cli import display
from vllm_ddtree.cli.engines import configs, driver
from vllm_ddtree.cli.engines.drafter import Drafter
from vllm_ddtree.cli.engines.local import Engine
from vllm_ddtree.cli.engines.workload import Workload
from vllm_ddtree.cli.prompts.builtin import PROMPTS
from vllm_ddtree.cli.tune import driver as tune_driver
from vllm_ddtree.cli.tune import view
from vllm_ddtree.cli.tune.finals import MIN_GAIN, Finals, Score
from vllm_ddtree.cli.tune.forecast import Forecast, acceptance, within_answer
from vllm_ddtree.tree.budget import ladder

BLOCK = Drafter("DFlash", "dflash", 7, least_adaptive_budget=8)
LENGTHS = tuple({"num_speculative_tokens": length} for length in range(1, 6))
STEPWISE = Drafter("EAGLE", "eagle", 3, True, LENGTHS, least_adaptive_budget=8)


def played(speed, budgets, limit=63, drafter=BLOCK, base=None):
    """`speed(budget, draft depth)` is over plain vLLM's. Also returns the configs that ran."""
    ran = []

    def measure(name, config):
        ran.append(config)
        if config is None:
            return Score([1.0], 1.0)
        depth = configs.options_of(config).get("draft_depth", drafter.depth)
        return Score([speed(config["num_speculative_tokens"], depth)], 2.0)

    finals = Finals(base or {}, drafter, measure)
    finals.play(budgets, limit)
    return finals, ran


@pytest.mark.parametrize(
    ("length", "kept"), [(1, []), (5, [[1, 3], []]), (7, [[1, 3], [], [2]]), (4, [[1, 3]])]
)
def test_paths_end_with_the_answer(length, kept):
    assert list(within_answer([[1, 3], [], [2, 4, 5], [1]], length)) == kept


def test_a_smaller_budget_keeps_the_start_of_each_path():
    paths = [[1, 3], [], [2, 4, 5], [1]]
    assert [acceptance(paths, budget) for budget in (0, 1, 3, 5)] == [1, 1.5, 2, 2.5]


def test_only_timed_budgets_are_ranked():
    forecast = Forecast([1, 1.5, 2.5, 2.6, 2.7], {0: 10, 1: 11, 3: 13, 4: 20}, concurrency=2)
    assert forecast.cost(2) == 12
    assert forecast.speed(2) > forecast.speed(3) == pytest.approx(400)
    assert forecast.ranking == [3, 1, 4]


@pytest.mark.parametrize("fastest", [15, 23, 31])
def test_the_measured_best_wins_whatever_was_estimated(fastest):
    finals, ran = played(lambda budget, _: 2 + (budget == fastest), [15, 23])
    assert [config and config["num_speculative_tokens"] for config in ran] == [None, 15, 23, 31]
    assert finals.config(finals.best) == {"method": "ddtree", "num_speculative_tokens": fastest}


def test_a_budget_that_start_up_advises_against_is_fixed():
    _, (_, *ran) = played(lambda *_: 2, [7, 11], limit=11)
    policies = {config["num_speculative_tokens"]: configs.options_of(config) for config in ran}
    assert (len(ran), policies) == (2, {7: {"budget_policy": "fixed"}, 11: {}})


@pytest.mark.parametrize(
    ("peak", "budget", "tried", "chosen"),
    [(1, 31, [2, 1, 4], 1), (3, 31, [2, 4], None), (5, 31, [2, 4, 5], 5), (5, 3, [2], None)],
)
def test_the_draft_depth_climbs_to_its_peak_within_the_budget(peak, budget, tried, chosen):
    finals, ran = played(lambda _, depth: 9 - abs(depth - peak), [budget], budget, STEPWISE)
    assert [configs.options_of(config)["draft_depth"] for config in ran[2:]] == tried
    assert configs.options_of(finals.config(finals.best)).get("draft_depth") == chosen


def test_the_users_own_depth_and_policy_are_kept():
    base = {"speculator_options": {"draft_depth": 2, "budget_policy": "fixed"}}
    finals, (_, *ran) = played(lambda *_: 2, [15], drafter=STEPWISE, base=base)
    assert [config["speculator_options"] for config in ran] == [base["speculator_options"]] * 2
    assert finals.best.name == "fixed budget 15"


@pytest.mark.parametrize(
    ("tokens", "concurrency", "drafter", "reason"),
    [
        ([1, 1.01, 1.02], 1, BLOCK, "The drafter is rarely right"),
        ([1, 1.01, 1.02], 1, Drafter("none", None), "repeat little of their context"),
        ([1, 1.5, 2], 1, BLOCK, "too cheap beside its drafts"),
        ([1, 1.5, 2], 32, BLOCK, "lower concurrency"),
    ],
)
def test_it_says_why_speculation_will_not_pay(tokens, concurrency, drafter, reason):
    forecast = Forecast(tokens, {0: 10, 1: 16, 2: 20}, concurrency)
    finals, _ = played(lambda *_: 1.04, [2], 2, drafter)
    assert finals.config(finals.best) is None
    assert all(part in view.verdict(forecast, finals) for part in (reason, "1.04 times"))


def test_the_printed_config_can_be_pasted_into_a_shell(capsys):
    forecast = Forecast([1, 2, 2.1], {0: 10, 1: 11, 2: 20}, 1)
    base = {"model": "/Ann's [bold] drafters/" + "x" * 200}
    finals, ran = played(lambda budget, _: 3 - budget, [1], 2, base=base)
    view.show(display.output(), "title", forecast, finals, limit=2)
    flag, text = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert (flag, json.loads(text)) == ("--speculative-config", ran[1])


@pytest.mark.slow
@pytest.mark.parametrize("has_drafter", [True, False])
def test_a_recording_gives_what_an_engine_of_its_width_accepts(pair, engine_arguments, has_drafter):
    base = {"model": str(pair.drafter)} if has_drafter else {}
    wide, narrow = configs.trees(base, 31), configs.trees(base, 11, budget_policy="fixed")
    # Small steps cut the prefills into chunks.
    arguments = engine_arguments | {"max_num_batched_tokens": 96, "max_num_seqs": 3}
    with (
        Engine("wide", arguments | {"speculative_config": wide}) as recorder,
        Engine("narrow", arguments | {"speculative_config": narrow}) as real,
    ):
        for temperature in (0, 1):
            workload = Workload(PROMPTS[:4], 1, temperature, max_tokens=40)
            paths = recorder.call(tune_driver.record, replace(workload, concurrency=3), 11)
            measured = real.call(driver.run, workload).acceptance
            assert acceptance(paths, 11) == pytest.approx(measured, rel=0.01)
            assert 1 < acceptance(paths, 1) < measured / 1.03


@pytest.mark.slow
def test_the_command_reports_every_budget_and_each_finalist(command, flags_for, tmp_path):
    flags = "--max-budget 7 --concurrency 2 --num-prompts 3 --max-tokens 32 --json"
    flags += f" --finalists 1 --repeats 1 --no-lookup --plot {tmp_path / 'a.svg'}"
    outcome = command("tune", *flags.split(), *flags_for("eagle3"))
    report = outcome.json()
    budgets = report["budgets"]
    assert [row["budget"] for row in budgets] == list(range(8))
    assert [row["budget"] for row in budgets if row["is_timed"]] == ladder(7)
    assert 1 == budgets[0]["acceptance"] < budgets[1]["acceptance"] < budgets[7]["acceptance"]
    assert "tokens a step" in (tmp_path / "a.svg").read_text()

    plain, *finalists = report["finalists"]
    assert report["family"] == "EAGLE-3"
    assert (plain["speculative_config"], plain["acceptance"]) == (None, 1)
    assert all(row["acceptance"] > 1 for row in finalists)
    assert not any(configs.options_of(r["speculative_config"])["context_lookup"] for r in finalists)
    fastest = max(finalists, key=lambda row: row["tokens_per_second"])
    pays = fastest["tokens_per_second"][0] >= MIN_GAIN * plain["tokens_per_second"][0]
    assert report["speculative_config"] == (fastest if pays else plain)["speculative_config"]
    assert pays != ("will not pay" in report["verdict"])
    # The commands pass start-up's advice on.
    assert "leave it out" not in outcome.err


@pytest.mark.slow
@pytest.mark.extended
def test_the_command_tunes_trees_that_have_no_drafter(command, no_drafter):
    flags = "--max-budget 11 --num-prompts 2 --max-tokens 32 --finalists 1 --repeats 1"
    outcome = command("tune", *flags.split(), *no_drafter)
    assert outcome.code == 0, outcome.err
    assert all(part in outcome.out for part in ("no drafter", "plain vLLM", "adaptive budget 11"))
    assert "draft depth" not in outcome.out and "leave it out" not in outcome.err
