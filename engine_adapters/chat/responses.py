"""A /v1/responses request as the chat request that an engine turns it into."""

from typing import Any

from engine_adapters.chat.conversation import merge_system
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.tools import Json
from engine_adapters.chat.traits import TemplateTraits
from engine_adapters.engines.dialect import Dialect

_DEVELOPER_LABEL = "Developer instructions:\n"


def responses_as_chat(body: Json, dialect: Dialect, traits: TemplateTraits) -> Json:
    if body.get("previous_response_id"):
        raise RenderError("the prompt of a request with previous_response_id is known only to its engine")
    items = body.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise RenderError('"input" must be a string or a list of items')

    messages: list[Json] = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    for item in items:
        message = _message(item, dialect)
        joins = message["role"] == "assistant" and bool(messages) and messages[-1]["role"] == "assistant"
        if not (joins and _merge(messages[-1], message, dialect)):
            messages.append(message)

    functions = [tool for tool in body.get("tools") or () if tool.get("type") == "function"]
    chat = {
        "messages": messages if not dialect.gathers_system or traits.inline_system else merge_system(messages, "\n\n"),
        "tools": [{"type": "function", "function": _function(tool, dialect)} for tool in functions],
        "tool_choice": _tool_choice(body.get("tool_choice")),
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }
    if dialect.responses_add_special_tokens:
        chat["add_special_tokens"] = True
    if dialect.continues_unfinished_item:
        final = items[-1] if items else {}
        unfinished = final.get("type", "message") == "message" and final.get("status") in ("in_progress", "incomplete")
        chat |= {"continue_final_message": unfinished, "add_generation_prompt": not unfinished}
    return chat


def _message(item: Json, dialect: Dialect) -> Json:
    kind = item.get("type") or "message"
    if kind == "function_call":
        function = {"name": item["name"], "arguments": item.get("arguments")}
        return {
            "role": "assistant",
            "tool_calls": [{"id": item.get("call_id"), "type": "function", "function": function}],
        }
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    if kind == "reasoning":
        full, summary = ([part["text"] for part in item.get(key) or ()] for key in ("content", "summary"))
        return {
            "role": "assistant",
            "reasoning_content": "\n".join((full or summary)[:1] if dialect.reads_first_part_only else summary or full),
        }
    if kind != "message":
        raise RenderError("an input item is of a type that is not rendered here")

    role, content = item["role"], item.get("content")
    if dialect.reads_first_part_only and role == "assistant" and isinstance(content, list):
        content = content[0].get("text", "") if content else ""
    if dialect.labels_developer and role == "developer":
        role, content = "system", _labelled(content)
    return {"role": role, "content": "" if content is None else content}


def _labelled(content: Any) -> Any:
    if isinstance(content, str):
        return _DEVELOPER_LABEL + content
    return [content[0] | {"text": _DEVELOPER_LABEL + content[0]["text"]}, *content[1:]]


def _merge(into: Json, item: Json, dialect: Dialect) -> bool:
    """Neighbouring assistant items are one message. vLLM starts another when a text or reasoning comes twice."""
    key = next(key for key in item if key != "role")
    old, new = into.get(key), item[key]
    if key == "tool_calls":
        into.setdefault(key, []).extend(new)
    elif not dialect.joins_assistant_texts and old is not None:
        return False
    elif not (old and new):
        into[key] = old or new
    elif isinstance(old, str) and isinstance(new, str):
        into[key] = old + ("\n\n" if key == "content" else "\n") + new
    else:
        into[key] = [*_parts(old), *_parts(new)]
    return True


def _parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _function(tool: Json, dialect: Dialect) -> Json:
    function = {key: tool.get(key) for key in ("name", "description", "parameters", "strict")}
    return function if not dialect.strict_defaults_false else function | {"strict": bool(tool.get("strict"))}


def _tool_choice(choice: Any) -> Any:
    if isinstance(choice, dict):
        return {"type": "function", "function": {"name": choice["name"]}} if "name" in choice else None
    return choice
