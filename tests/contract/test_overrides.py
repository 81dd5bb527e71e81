"""What we override in vLLM, so that an upgrade fails with a list of what moved or changed."""

import ast
import inspect
import textwrap
from pathlib import Path
from unittest import mock

import pytest

from tests.contract import overrides
from vllm_ddtree._harness.child import in_child

pytestmark = pytest.mark.slow

PINNED = Path(overrides.__file__).with_suffix(".txt").read_text().splitlines()
# By method of vLLM's runner, the calls that a step of trees needs in this order.
ORDERS = {
    # The last two are the model state's, which read the layout.
    "execute_model": (
        "finish_requests add_requests prepare_inputs prepare_attn prepare_attn prepare_inputs"
    ),
    "sample": "compute_sample_logits apply_grammar_bitmask rejection_sampler",
    "sample_tokens": "receive sample AsyncOutput postprocess_sampled propose finalize_step",
}


def test_every_override_is_pinned_with_vllms_signature():
    assert in_child(overrides.lines) == PINNED


def test_a_changed_signature_and_a_lost_method_are_noticed():
    def after_an_upgrade():
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        del GPUModelRunner.prepare_attn
        with mock.patch.object(GPUModelRunner, "sample", lambda self, batch: None):
            return overrides.lines()

    moved = {line.partition("(")[0] for line in set(PINNED) - set(in_child(after_an_upgrade))}
    assert moved == {f"TreeRunner over GPUModelRunner.{n}" for n in ("prepare_attn", "sample")}


def misfits():
    """The methods that could not take a call which fills all of vLLM's parameters."""
    for name, members in overrides.overrides().items():
        ours, stock = map(overrides.signature, members)
        if ours is not None and stock is not None and not name.endswith("__init__"):
            kinds = [(p.name, p.kind) for p in stock.parameters.values()]
            in_order = [n for n, kind in kinds if kind == inspect.Parameter.POSITIONAL_OR_KEYWORD]
            by_name = {n: n for n, kind in kinds if kind == inspect.Parameter.KEYWORD_ONLY}
            try:
                ours.bind(*in_order, **by_name)
            except TypeError:
                try:  # vLLM passes some by name
                    count = sum(p.kind == p.POSITIONAL_OR_KEYWORD for p in ours.parameters.values())
                    ours.bind(*in_order[:count], **dict.fromkeys(in_order[count:]), **by_name)
                except TypeError as error:
                    yield f"{name}: {error}"


def test_every_override_takes_all_of_vllms_arguments():
    assert in_child(lambda: list(misfits())) == []


def calls_in(method):
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    source = textwrap.dedent(inspect.getsource(getattr(GPUModelRunner, method)))
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    calls.sort(key=lambda call: (call.lineno, call.col_offset))
    return [ast.unparse(call.func).rpartition(".")[2] for call in calls]


@pytest.mark.parametrize("method", ORDERS)
def test_vllm_calls_the_phases_in_the_order_that_a_step_relies_on(method):
    expected = ORDERS[method].split()
    assert [name for name in in_child(calls_in, method) if name in expected] == expected
