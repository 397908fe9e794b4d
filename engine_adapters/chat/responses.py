"""A /v1/responses request as the chat request that an engine turns it into."""

import base64
import json
import zlib
from typing import Any

from engine_adapters.chat.arguments import ArgumentReader
from engine_adapters.chat.conversation import is_media, text_part
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.response_tools import SEARCH_NAME, declared_tools, full_name, functions_of, search_result
from engine_adapters.chat.tools import Json
from engine_adapters.chat.traits import TemplateTraits
from engine_adapters.engines.dialect import Dialect

_DEVELOPER_LABEL = "Developer instructions:"
_MOST_UNPACKED_RATIO = 32
"""Text packs to about a third. The bound keeps a small request from unpacking to gigabytes."""


def responses_as_chat(body: Json, dialect: Dialect, traits: TemplateTraits) -> Json:
    items, tools = input_items(body, dialect), declared_tools(body, dialect)
    functions = list(functions_of(tools, dialect))
    referable = {function["name"] for function in functions} if traits.shows_references else set()
    messages: list[Json] = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    for item in items:
        if (message := _message(item, dialect, referable)) is None:
            continue
        joins = message["role"] == "assistant" and bool(messages) and messages[-1]["role"] == "assistant"
        if not (joins and (_join if dialect.joins_assistant_texts else _fill)(messages[-1], message)):
            messages.append(message)

    gathers = dialect.gathers_system == "always" or (dialect.gathers_system == "if_needed" and not traits.inline_system)
    chat = {
        "messages": _gathered(messages) if gathers else messages,
        "tools": [{"type": "function", "function": function} for function in functions] if tools else None,
        "tool_choice": _tool_choice(body.get("tool_choice")),
        "reasoning_effort": effort_of(body, dialect),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }
    if dialect.responses_add_special_tokens:
        chat["add_special_tokens"] = True
    if dialect.continues_unfinished_item:
        final = items[-1] if items else {}
        unfinished = final.get("status") in ("in_progress", "incomplete")
        unfinished &= final.get("type", "message") in ("message", "reasoning")
        chat |= {"continue_final_message": unfinished, "add_generation_prompt": not unfinished}
    return chat


def input_items(body: Json, dialect: Dialect) -> list[Json]:
    if body.get("previous_response_id"):
        raise RenderError("the prompt of a request with previous_response_id is known only to its engine")
    items = body.get("input")
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise RenderError('"input" must be a string or a list of items')
    return [item for item in items if item.get("type") != "additional_tools"] if dialect.reads_tool_search else items


def effort_of(body: Json, dialect: Dialect) -> Any:
    reasoning = body.get("reasoning")
    return None if reasoning is None else reasoning.get("effort", dialect.default_effort)


def call_arguments(item: Json) -> Any:
    if item["type"] == "custom_tool_call":
        return json.dumps({"input": item.get("input") or ""}, ensure_ascii=False)
    return item.get("arguments")


def reasoning_text(item: Json, dialect: Dialect) -> str:
    full, summary = ([part["text"] for part in item.get(key) or ()] for key in ("content", "summary"))
    if dialect.reads_first_part_only:
        return "".join((full or summary)[:1])
    text = "\n".join(filter(None, summary)) or "\n".join(filter(None, full))
    return text or _unpacked(item.get("encrypted_content") or "", dialect.packed_reasoning_prefix)


def _unpacked(state: str, prefix: str | None) -> str:
    if prefix is None or not state.startswith(prefix):
        return ""
    try:
        packed = base64.urlsafe_b64decode(state[len(prefix) :])
        return zlib.decompressobj().decompress(packed, _MOST_UNPACKED_RATIO * len(packed)).decode()
    except (ValueError, zlib.error):
        return ""


def _message(item: Json, dialect: Dialect, referable: set[str]) -> Json | None:
    kind = item.get("type") or "message"
    if "role" in item:
        return _said(item, dialect)
    if kind in ("function_call", "custom_tool_call", "tool_search_call"):
        return {"role": "assistant", "tool_calls": [_call(item, dialect)]}
    if kind == "reasoning":
        text = reasoning_text(item, dialect)
        return {"role": "assistant", "reasoning_content": text} if text or dialect.reads_first_part_only else None
    if kind == "tool_search_output":
        output = search_result(item.get("tools") or [], referable, dialect)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        output = item.get("output") or ""
        if dialect.joins_output_parts and isinstance(output, list) and not any(map(is_media, output)):
            output = "".join(part["text"] for part in output)
    else:
        raise RenderError("an input item is of a type that is not rendered here")
    return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}


def _call(item: Json, dialect: Dialect) -> Json:
    kind, arguments = item["type"], call_arguments(item)
    if kind == "tool_search_call":
        name, arguments = SEARCH_NAME, arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    else:
        in_namespace = kind == "function_call" or dialect.full_custom_tools
        name = full_name(item.get("namespace") if in_namespace else None, item["name"], dialect)
    if dialect.responses_forgive_arguments and not _is_object(arguments):
        arguments = "{}"
    return {"id": item.get("call_id"), "type": "function", "function": {"name": name, "arguments": arguments}}


def _is_object(arguments: Any) -> bool:
    return isinstance(ArgumentReader().decode(arguments) if isinstance(arguments, str) else arguments, dict)


def _said(item: Json, dialect: Dialect) -> Json:
    role, content = item["role"], item.get("content")
    if dialect.reads_first_part_only and role == "assistant" and isinstance(content, list):
        content = content[0].get("text", "") if content else ""
    if role == "developer" and dialect.responses_developer != "kept":
        role, content = "system", _labelled(content) if dialect.responses_developer == "labelled" else content
    message = {"role": role, "content": content}
    if "tools" in item:
        message["tools"] = item["tools"]
    return message | {"phase": item["phase"]} if dialect.reads_phase and item.get("phase") else message


def _labelled(content: Any) -> Any:
    if isinstance(content, str):
        return f"{_DEVELOPER_LABEL}\n{content}"
    for at, part in enumerate(content):
        if "text" in part:
            return [*content[:at], text_part(f"{_DEVELOPER_LABEL}\n{part['text']}"), *content[at + 1 :]]
    return [text_part(_DEVELOPER_LABEL), *content]


def _fill(into: Json, item: Json) -> bool:
    """Adds an assistant's item to the message before it, unless that already has a text, or reasoning, of its own."""
    key = next(key for key in item if key != "role")
    if key == "tool_calls":
        into.setdefault(key, []).extend(item[key])
    elif key in into:
        return False
    else:
        into[key] = item[key]
    return True


def _join(into: Json, item: Json) -> bool:
    """Appends an assistant's item to the message before it, unless they belong to different phases."""
    if into.get("phase") != item.get("phase") and into.keys() != {"role", "reasoning_content"}:
        return False
    for key, new in item.items():
        old = into.get(key)
        if key in ("role", "phase") or not old:
            into[key] = new
        elif key == "tool_calls":
            old.extend(new)
        elif new and isinstance(old, str) and isinstance(new, str):
            into[key] = old + ("\n\n" if key == "content" else "\n") + new
        elif new:
            into[key] = [*_parts(old), *_parts(new)]
    return True


def _parts(content: str | list[Json]) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else content


def _gathered(messages: list[Json]) -> list[Json]:
    """The text of all system messages becomes one in front."""
    parts = [part for message in messages if message["role"] == "system" for part in _parts(message["content"])]
    system = [{"role": "system", "content": "\n\n".join(part["text"] for part in parts if "text" in part)}]
    return system * bool(parts) + [message for message in messages if message["role"] != "system"]


def _tool_choice(choice: Any) -> Any:
    if isinstance(choice, dict):
        return {"type": "function", "function": {"name": choice["name"]}} if "name" in choice else None
    return choice
