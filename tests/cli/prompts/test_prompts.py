import json

import pytest

from vllm_ddtree.cli.engines.workload import Workload, evenly_spaced
from vllm_ddtree.cli.errors import CommandError
from vllm_ddtree.cli.prompts import read_prompts
from vllm_ddtree.cli.prompts.builtin import PROMPTS, WARM_UP_PROMPTS

TWO = ["Café, please", "Why?"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
ANSWER = {"role": "assistant", "content": "Because."}


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, field=None):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(path, field)

    return write_and_read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Café, please\n\n Why? \n"),
        ("a.txt", "Café, please\r\nWhy?".encode("utf-16")),
        ("a.txt", "Café, please\rWhy?".encode("utf-16-le")),
        ("a.txt", "Café, please\nWhy?".encode("utf-8-sig")),
        ("a.txt", "Café, please\nWhy?".encode("cp1252")),
        ("a.txt", '{"prompt": "Café, please"}\n{"prompt": "Why?"}'),
        ("a.jsonl", '{"Prompt ": "Café, please"}\n\n# note\n{"turns": ["Why?", "And?"]}'),
        ("a.jsonl", '"Café, please"\n{"body": {"prompt": "Why?"}}'),
        ("a.jsonl", '```json\n["Café, please", "Why?"]\n```\n'),
        ("a.json", '[{"question": "Café, please",}, // note\n{"text": "Why?"},]'),
        ("a.json", '{"name": "set", "prompts": ["Café, please", "Why?"]}'),
        ("a.json", '{"train": [{"prompt": "Café, please"}, {"prompt": "Why?"}]}'),
        ("a.CSV", 'id,prompt\n1,"Café, please"\n,\n2,Why?\n'),
        ("a.csv", "My prompts\n\nid;Prompt;\n1;Café, please;\n2;Why?;\n"),
        ("a.csv", "sep=|\nid|prompt\n1|Café, please\nid|prompt\n2|Why?\n"),
        ("a.csv", "prompt\nCafé, please\nWhy?\n"),
        ("a.tsv", "prompt\tid\nCafé, please\t1\nWhy?\t2\n"),
    ],
)
def test_the_same_prompts_however_they_were_saved(read, name, content):
    assert read(name, content) == TWO


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*CHAT, ANSWER]},
        {"system": "Be brief.", "prompt": "Why?"},
        {
            "conversations": [
                {"from": "system", "value": "Be brief."},
                {"from": "human", "value": "Why?"},
            ]
        },
        [CHAT],
        CHAT,
    ],
)
def test_chats(read, record):
    assert read("a.json", json.dumps(record)) == [CHAT]


def test_a_cell_may_hold_a_chat(read):
    assert read("a.csv", 'messages\n"' + json.dumps(CHAT).replace('"', '""') + '"') == [CHAT]


def test_an_instruction_keeps_its_input(read):
    assert read("a.csv", "instruction,input\nSum,1 2\nSing,\n") == ["Sum\n\n1 2", "Sing"]


def test_what_looks_like_syntax_inside_a_prompt_is_kept(read):
    prompt = 'see http://a/b /* c */ [1,] "d" \\\n\u2028\u00a0e\u0301 ```'
    assert read("a.jsonl", json.dumps({"prompt": prompt}, ensure_ascii=False)) == [prompt]
    assert read("a.csv", 'prompt,id\n"' + prompt.replace('"', '""') + '",1') == [prompt]


def test_a_named_field_wins(read):
    assert read("a.jsonl", '{"prompt": "no", "My Ask": "yes"}', "my_ask") == ["yes"]
    assert read("a.csv", "prompt,ask\nno,yes", "ask") == ["yes"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '"a"\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: this is not valid JSON"),
        ("a.jsonl", '"a"\n{"prompt": "b\n{"prompt": "c"}', "line 2: this is not valid JSON"),
        ("a.jsonl", '"a"\n{"ask": "b"}', "line 2: no key is named 'prompt' .found 'ask'.*--field"),
        ("a.jsonl", '"a"\n{"prompt": 7}', "line 2: expected text or chat messages"),
        ("a.jsonl", json.dumps({"messages": [ANSWER]}), "line 1: .* no message from the user"),
        ("a.jsonl", '{"messages": [{"role": "usr", "content": "a"}]}', "line 1: .* role is 'usr'"),
        ("a.json", '[\n"a",\n/* x\ny */\n{"prompt": null}\n]', "line 5: the prompt is empty"),
        ("a.json", '{"data": [\n"a",\n""\n]}', "line 3: the prompt is empty"),
        ("a.json", '[\n"a",\n{"prompt" "b"}\n]', "line 3: this is not valid JSON"),
        ("a.json", '{"data": ["a",\n"b"\n"c"]}', "line 3: this is not valid JSON"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,c, d\n', "line 4: this row has 3 cells"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a quote opens here"),
        ("a.csv", "id,ask\n1,a\n", "line 1: no column is named 'prompt' .found 'id', 'ask'"),
        ("a.txt", "é\n".encode() + b"\xff", "line 2: this is not UTF-8"),
        ("a.txt", "a\nжизнь".encode("cp1251"), "line 2: this is not UTF-8"),
        ("a.xlsx", b"PK\x03\x04", "not a text file"),
        ("a.csv", "prompt\n", "holds no prompts"),
        ("a.json", "[]", "holds no prompts"),
        ("a.txt", "", "holds no prompts"),
    ],
)
def test_what_cannot_be_read_is_named(read, name, content, message):
    with pytest.raises(CommandError, match=f"{name}.*{message}"):
        read(name, content)


def test_a_sample_spans_the_file():
    assert evenly_spaced(list("abcdefgh"), 4) == list("aceg")
    assert evenly_spaced(list("ab"), 4) == list("ab")


def test_warming_up_keeps_the_load_and_changes_the_prompts():
    warm_up = Workload(PROMPTS, concurrency=20, temperature=1).warm_up()
    assert (len(list(warm_up.requests())), warm_up.temperature) == (20, 1)
    assert set(warm_up.prompts) <= set(WARM_UP_PROMPTS) - set(PROMPTS)
