"""Chats with tools, from the file to the tokens."""

import csv
import json

import kit
import pyarrow
import pyarrow.parquet
import pytest

from shrinklab.data import texts, tokens
from shrinklab.errors import LabError


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": f"About {name}", "parameters": parameters}}


def call(name, arguments):
    return {"id": f"id-{name}", "type": "function", "function": {"name": name, "arguments": arguments}}


TOOLS = [tool("tides", "harbour"), tool("ferries", "day")]
PARTS = [{"type": "text", "text": "I am in Oban."}, {"type": "text", "text": "When can I sail?"}]
CALLS = [call("tides", '{"harbour": "Oban"}'), call("ferries", '{"day": "Monday"}')]
MESSAGES = [
    {"role": "user", "content": PARTS},
    {"role": "assistant", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "id-tides", "content": "high at noon"},
    {"role": "tool", "tool_call_id": "id-ferries", "content": "none after six"},
    {"role": "assistant", "content": "At noon."},
]
PICTURE = {"role": "user", "content": [PARTS[0], {"type": "image_url", "image_url": {"url": "map.png"}}]}
WITH_TOOLS = (
    "{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls %}[call]{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
)
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{{ m.content }}{% endfor %}"
)
TWO_ROLES = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"


@pytest.fixture
def read(tmp_path):
    def rows(*raw):
        (tmp_path / "chats.jsonl").write_text(texts.as_json_lines(raw))
        return texts.read_rows(str(tmp_path / "chats.jsonl"), "train")

    return rows


def rendered(row, template):
    tokenizer = kit.make_tokenizer()
    tokenizer.chat_template = template
    return tokenizer.decode(tokens.encode(tokenizer, row, 2000))


@pytest.mark.parametrize("template", [WITH_TOOLS, kit.TEMPLATE, ALTERNATING, TWO_ROLES, None])
def test_tools_calls_and_results_reach_the_tokens_once_whatever_the_template(read, template):
    text = rendered(*read({"tools": TOOLS, "messages": MESSAGES}), template)
    signs = ["About ferries", "Oban.\nWhen", '{"harbour": "Oban"}', '{"day": "Monday"}', "high at noon", "after six"]
    assert [text.count(sign) for sign in signs] == [1] * 6
    assert template != WITH_TOOLS or ('[call]tides{"harbour"' in text and text.startswith("[tools]"))


def test_a_chat_is_the_same_from_a_stored_copy_csv_and_parquet(read, tmp_path):
    messages = [{"role": "user", "content": "I am in Oban.\nWhen can I sail?"}, *MESSAGES[1:]]
    rows = read({"tools": TOOLS, "messages": MESSAGES})
    pyarrow.parquet.write_table(pyarrow.table({"tools": [TOOLS], "messages": [messages]}), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([["tools", "messages"], [json.dumps(TOOLS), json.dumps(MESSAGES)]])
    assert read(*rows) == rows and rows[0]["tools"] == TOOLS
    assert [texts.read_rows(str(tmp_path / name), "") for name in ("a.csv", "a.parquet")] == [rows, rows]


def test_sharegpt_keeps_its_system_prompt_and_function_calls(read):
    turns = [("human", "Tides?"), ("function_call", '{"name": "tides", "arguments": {}}'), ("observation", "noon")]
    conversation = [{"from": role, "value": value} for role, value in turns]
    (row,) = read({"system": "Be brief.", "tools": json.dumps([TOOLS[0]["function"]]), "conversations": conversation})
    assert row["tools"] == TOOLS[:1]
    assert rendered(row, WITH_TOOLS).endswith("[system]Be brief.[user]Tides?[assistant][call]tides{}[tool]noon")


def test_a_chat_about_a_picture_is_left_out_and_named(read, capsys):
    assert len(read({"messages": MESSAGES}, {"messages": [PICTURE]})) == 1
    assert "left out row 2, for a part of type image" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        (PICTURE, "holds no text. Left out: row 1, for a part of type image"),
        ({"role": "assistant", "answer": "Hi"}, "row 1, turn 2 has no `content` or `tool_calls`, only: role, answer"),
        ({"speaker": "user", "content": "Hi"}, "turn 2 has no `role`"),
        ({"role": "assistant", "content": [{"type": "tool_use", "name": "tides"}]}, "a part of type 'tool_use'"),
        ({"role": "assistant", "tool_calls": [{"id": "1"}]}, "a tool call with no function's `name`"),
    ],
)
def test_a_turn_that_cannot_be_read_is_named(read, turn, cause):
    with pytest.raises(LabError, match=cause):
        read({"messages": [MESSAGES[0], turn]})


def test_a_role_that_the_template_would_drop_is_refused(read):
    (row,) = read({"messages": [MESSAGES[0], {"role": "agent", "content": "At noon."}]})
    assert "[agent]At noon." in rendered(row, kit.TEMPLATE)
    with pytest.raises(LabError, match="drops turns of 'agent'"):
        rendered(row, TWO_ROLES)
