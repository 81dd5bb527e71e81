"""Reasoning, tool calls, JSON and stops through real servers, with Kimi's parsers and grammar.

The miniature knows no language. It is steered towards an answer that the grammar must mend, and a
scripted proposer plants the result on late branches, so that markers fall inside accepted paths.
"""

import json
import re

import openai
import pytest
from tokenizers import Tokenizer

from tests.engines import ddtree
from tests.scripted import follow_script, steer_target, write_script
from tests.servers import Server
from vllm_ddtree._harness.miniatures import kimi

pytestmark = pytest.mark.slow

IDS = kimi.TOKEN_IDS
WORD = {"type": "string", "pattern": "^[et]{6,9}$"}
SCHEMA = {
    "type": "object",
    "properties": {"word": WORD},
    "required": ["word"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "say", "parameters": SCHEMA, "strict": True}}]
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "word", "schema": SCHEMA}}
ASKS = {
    "auto": {"tools": TOOLS, "tool_choice": "auto"},
    "required": {"tools": TOOLS, "tool_choice": "required"},
    "named": {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "say"}}},
    "json": {"response_format": JSON_FORMAT},
}
# Each ? is the target's own choice, and the schema forbids each X.
THOUGHT, ARGUMENTS = "So é ??? €?.</think>", '{"word": "X?XX?XX"}'
CALL = "<|tool_call_begin|>functions.say:{}<|tool_call_argument_begin|>{}<|tool_call_end|>"


def wish(kind):
    if kind == "json":
        return THOUGHT + ARGUMENTS
    calls = "".join(CALL.format(index, ARGUMENTS) for index in range(1 if kind == "named" else 2))
    return f"{THOUGHT}<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("agent")


@pytest.fixture
def script(folder):
    yield folder / "script.json"
    for path in folder.iterdir():
        path.unlink()


@pytest.fixture
def steer(folder):
    tokenizer = Tokenizer.from_file(str(kimi.miniature().target / "tokenizer.json"))

    def steer(text):
        ids = tokenizer.encode(text + "<|im_end|>").ids
        (folder / "wish.json").write_text(json.dumps([None if i == ord("?") else i for i in ids]))

    return steer


def _server(spec, folder):
    def before():
        steer_target(folder / "wish.json")
        follow_script(folder / "script.json")

    parsers = {"tool_call_parser": "kimi_k2", "reasoning_parser": "kimi_k2"}
    flags = {"enable_auto_tool_choice": True, "language_model_only": True, **parsers}
    return Server(kimi.miniature().target, spec, before=before, **flags)


@pytest.fixture(scope="module")
def plain(folder):
    with _server(None, folder) as server:
        yield server


@pytest.fixture(scope="module")
def trees(folder):
    with _server(ddtree(kimi.miniature().drafter), folder) as server:
        yield server


def ask(server, stream=False, **request):
    """The answer's parts, with a stream's pieces joined."""
    reply = server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": "Say a word."}],
        stream=stream,
        extra_body={"return_token_ids": True, "stop_token_ids": [IDS["<|im_end|>"]]},
        **({"stream_options": {"include_usage": True}} if stream else {}),
        **{"temperature": 1.0, "max_tokens": 120, "seed": 3} | request,
    )
    found = {"prompt": [], "tokens": [], "reasoning": "", "content": "", "calls": {}}
    for chunk in reply if stream else [reply]:
        chunk = chunk.model_dump()
        found["prompt"] += chunk.get("prompt_token_ids") or []
        if chunk["usage"]:
            found["usage"] = chunk["usage"]["prompt_tokens"], chunk["usage"]["completion_tokens"]
        for choice in chunk["choices"]:
            message = choice["delta" if stream else "message"]
            found["tokens"] += choice.get("token_ids") or []
            found["finish"] = choice["finish_reason"]
            for part in ("reasoning", "content"):
                found[part] += message.get(part) or ""
            for index, call in enumerate(message.get("tool_calls") or []):
                joined = found["calls"].setdefault(call.get("index", index), ["", ""])
                joined[0] += call["function"]["name"] or ""
                joined[1] += call["function"]["arguments"] or ""
    return found


def plant(script, answer, depth):
    write_script(script, [answer["prompt"] + answer["tokens"]], depth)


@pytest.mark.parametrize("kind", ASKS)
def test_constrained_answers_are_plain_vllms_with_the_marker_anywhere_in_a_path(
    plain, trees, script, steer, kind
):
    steer(wish(kind))
    expected = ask(plain, **ASKS[kind])
    texts = [expected["content"]] if kind == "json" else [a for _, a in expected["calls"].values()]
    assert len(texts) == wish(kind).count("word")
    assert all(re.fullmatch("[et]{7}", json.loads(text)["word"]) for text in texts)
    marker, places = expected["tokens"].index(IDS["</think>"]), set()
    for depth, stream in ((1, False), (3, True), (4, False), (5, True)):
        plant(script, expected, depth)
        trees.take_steps()
        assert ask(trees, stream, **ASKS[kind]) == expected
        # Side branches were accepted all the way: before the constraint, and inside the call.
        num_whole = (len(expected["tokens"]) - 1) // (depth + 1)
        paths = [step["path"] for step in trees.take_steps()[:num_whole]]
        assert paths == [list(range(3, 3 * depth + 1, 3))] * num_whole
        place = (marker - 1) % (depth + 1)
        places.add("first" if place == 0 else "bonus" if place == depth else "later")
    assert places == {"first", "later", "bonus"}


def test_the_drafters_own_trees_serve_a_tool_call(plain, trees, script, steer):
    steer(wish("required"))
    trees.take_steps()
    assert ask(trees, **ASKS["required"]) == ask(plain, **ASKS["required"])
    assert any(s["origins"][node - 1] for s in trees.take_steps() for node in s["path"])


def test_a_marker_on_a_rejected_branch_changes_nothing(plain, trees, script, steer):
    steer(wish("json"))
    expected = ask(plain, **ASKS["json"])
    write_script(script, [expected["prompt"] + expected["tokens"]], 5, decoy=IDS["</think>"])
    trees.take_steps()
    assert ask(trees, **ASKS["json"]) == expected
    first = trees.take_steps()[0]
    assert (first["tokens"][0], len(first["path"])) == (IDS["</think>"], 5)


@pytest.mark.parametrize("stream", [False, True])
def test_stops_inside_a_path_give_plain_vllms_text_reason_and_usage(
    plain, trees, script, steer, stream
):
    steer("ABCDEFGHIJKLMNOP")
    base = {"max_tokens": 16}
    whole = ask(plain, **base)
    plant(script, whole, 5)
    stops = [{"stop": [whole["reasoning"][end - 3 : end]]} for end in (4, 7, 9, 12)]
    trees.take_steps()
    for stop in (*stops, {"max_tokens": 3}, {"max_tokens": 9}):
        expected = ask(plain, stream, **base | stop)
        assert len(expected["tokens"]) < 16
        assert ask(trees, stream, **base | stop) == expected
    assert max(len(step["path"]) for step in trees.take_steps()) == 5


def test_a_bad_parameter_gets_a_400_and_metrics_are_served(trees, script):
    for bad in ({"temperature": -1}, {"top_p": 0}, {"logit_bias": {9999: 1}}):
        with pytest.raises(openai.BadRequestError):
            ask(trees, **bad)
    ask(trees, max_tokens=40)
    lines = trees.http.get("/metrics").text.splitlines()
    (side,) = [x for x in lines if x.startswith("vllm:ddtree_accepted_nodes_total") and "side" in x]
    assert float(side.split()[-1]) > 0
    assert " ERROR " not in trees.log
