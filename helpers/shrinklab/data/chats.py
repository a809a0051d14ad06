"""Chats: reading OpenAI's and ShareGPT's forms into the one that chat templates take, and rendering all of it."""

import json
from contextlib import suppress
from datetime import date
from typing import Any

from shrinklab.errors import LabError, first_line
from shrinklab.records import JsonObject

ROLES = {"human": "user", "gpt": "assistant", "developer": "system", "function": "tool", "observation": "tool"}
KNOWN_ROLES = ("system", "user", "assistant", "tool")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
MEDIA_PARTS = ("image", "audio", "video", "file", "document")
PASSED_ON = ("name", "tool_call_id", "reasoning_content")
# Granite's chat template, among others, holds today's date. Fix it, or no result could be repeated tomorrow.
FIXED_DATE = {"strftime_now": date(2025, 1, 1).strftime}


class NotText(Exception):
    """A row that holds more than text, and would mean something else without it. The message says what."""


def read(fields: JsonObject, where: str) -> JsonObject:
    """Return a row's `messages`, and its `tools` if it has any."""
    turns = _objects(fields.get("messages") or fields["conversations"], f"{where}: `messages`")
    messages = [_message(turn, f"{where}, turn {number}") for number, turn in enumerate(turns, 1)]
    if isinstance(system := fields.get("system"), str) and system and all(m["role"] != "system" for m in messages):
        messages.insert(0, {"role": "system", "content": system.strip()})
    tools = _objects(fields.get("tools") or fields.get("functions") or [], f"{where}: `tools`")
    tools = [tool if "type" in tool and "name" not in tool else _as_tool(tool) for tool in tools]
    return {"messages": messages} | ({"tools": tools} if tools else {})


def _as_tool(definition: JsonObject) -> JsonObject:
    function = definition.get("function") or {key: value for key, value in definition.items() if key != "type"}
    return {"type": "function", "function": function}


def _parsed(value: Any) -> Any:
    """Read JSON that is held in a string, as CSV holds it, and OpenAI a call's arguments."""
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value


def _objects(value: Any, what: str) -> list[JsonObject]:
    if not isinstance(items := _parsed(value), list) or not all(isinstance(item, dict) for item in items):
        raise LabError(f"{what} should be a JSON list of objects.")
    return items


def _message(turn: JsonObject, where: str) -> JsonObject:
    fields = {key.strip().lower(): value for key, value in turn.items()}
    if not isinstance(role := fields.get("role") or fields.get("from"), str):
        raise LabError(f"{where} has no `role`, only: {', '.join(fields)}. Give each turn a role and content.")
    role, content = role.strip().lower(), fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or fields.get("function_call") or []
    if role == "function_call":  # ShareGPT's way
        role, content, calls = "assistant", "", _parsed(content)
    if not calls and not fields.keys() & {"content", "value"}:
        raise LabError(f"{where} has no `content` or `tool_calls`, only: {', '.join(fields)}. Give it one of them.")
    role = ROLES.get(role, role)
    message: JsonObject = {"role": role, "content": _text(content, where, is_result=role == "tool").strip()}
    if calls:
        listed = _objects([calls] if isinstance(calls, dict) else calls, f"{where}: `tool_calls`")
        message["tool_calls"] = [_call(call, where) for call in listed]
    return message | {key: fields[key] for key in PASSED_ON if fields.get(key)}


def _text(content: Any, where: str, is_result: bool = False) -> str:
    """Return a turn's text. Parts are joined by a line break, as vLLM joins them."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    kinds = [str(part.get("type", "text" if "text" in part else "")) for part in parts if isinstance(part, dict)]
    if media := next((word for kind in kinds for word in MEDIA_PARTS if word in kind), None):
        raise NotText(f"a part of type {media}")
    if isinstance(content, int | float) or (is_result and not set(kinds) & set(TEXT_PARTS)):
        return json.dumps(content, ensure_ascii=False)
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in parts]
    if set(kinds) - set(TEXT_PARTS) or not all(isinstance(text, str) for text in texts):
        found = next((f"of type '{kind}'" for kind in kinds if kind and kind not in TEXT_PARTS), "with no `text`")
        raise LabError(f"{where} has a part {found}. Give chats in OpenAI's form, with text parts and `tool_calls`.")
    return "\n".join(map(str, texts))


def _call(call: JsonObject, where: str) -> JsonObject:
    """Return a tool call with its arguments parsed. Left as a string, a template would quote them a second time."""
    function = call.get("function", call)
    if not isinstance(function, dict) or not function.get("name"):
        raise LabError(f"{where} has a tool call with no function's `name`. Add it, or remove the call.")
    arguments = _parsed(function.get("arguments") or function.get("parameters") or {})
    named = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call["id"]} | named if call.get("id") else named


def spelled_out(message: JsonObject) -> str:
    """Return a turn's text, followed by its tool calls as JSON."""
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def render(tokenizer: Any, chat: JsonObject) -> str:
    """Put a chat in the model's format. What its template would drop of tools, calls and results is given as text."""
    messages, tools = chat["messages"], chat.get("tools")
    if tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
        shown = _tool_parts_shown(tokenizer)
        if "calls" not in shown:
            messages = [
                {key: m[key] for key in m if key != "tool_calls"} | {"content": spelled_out(m)} for m in messages
            ]
        if "results" not in shown:
            messages = _results_as_user_turns(messages)
        if tools and "tools" not in shown:
            listed = json.dumps(tools, ensure_ascii=False, default=str)
            messages, tools = [messages[0] | {"content": f"{messages[0]['content']}\n\n{listed}"}, *messages[1:]], None
    if not tokenizer.chat_template:
        return "\n\n".join(message["content"] for message in messages)
    try:
        text = _apply(tokenizer, messages, tools)
    except Exception as error:
        roles = ", ".join(message["role"] for message in messages[:8])
        raise LabError(
            f"The chat template refuses a row ({first_line(error)}). Its turns begin {roles}, and its first says "
            f"{messages[0]['content'][:60]!r}. Correct or remove such rows."
        ) from error
    for message in messages:
        if message["role"] not in KNOWN_ROLES and message["content"] not in text:
            raise LabError(f"The chat template drops turns of '{message['role']}'. Rename it user or assistant.")
    return text


def _apply(tokenizer: Any, messages: list[JsonObject], tools: list[JsonObject] | None = None) -> str:
    return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **FIXED_DATE)


def _tool_parts_shown(tokenizer: Any) -> set[str]:
    """Find which of `tools`, `calls` and `results` a chat template writes out, by giving it a marked one of each."""
    parameters = {"type": "object", "properties": {}, "required": []}
    tool = _as_tool({"name": "probe", "description": "probe_tools", "parameters": parameters})
    call = _call({"id": "123456789", "name": "probe", "arguments": {"probe_calls": 1}}, "")
    turns: list[JsonObject] = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "name": "probe", "content": "probe_results"},
        {"role": "assistant", "content": "b"},
    ]
    with suppress(Exception):  # with no template, or one that refuses a tool's turn, none is shown
        text = _apply(tokenizer, turns, [tool])
        return {part for part in ("tools", "calls", "results") if f"probe_{part}" in text}
    return set()


def _results_as_user_turns(messages: list[JsonObject]) -> list[JsonObject]:
    """Give tools' results to the user's turn. Several in a row become one, so that turns still alternate."""
    turns: list[JsonObject] = []
    for before, message in zip([{"role": ""}, *messages], messages, strict=False):
        if before["role"] == "tool" and message["role"] in ("tool", "user"):
            turns[-1]["content"] += f"\n{message['content']}"
        else:
            turns.append({"role": "user", "content": message["content"]} if message["role"] == "tool" else message)
    return turns
