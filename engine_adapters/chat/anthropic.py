"""A /v1/messages request as the chat request that an engine turns it into."""

import json
from itertools import groupby
from typing import Any

from engine_adapters.chat.conversation import BILLING_HEADER, text_part
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.tools import Json
from engine_adapters.chat.traits import TemplateTraits
from engine_adapters.engines.dialect import Dialect


def messages_as_chat(body: Json, dialect: Dialect, traits: TemplateTraits) -> Json:
    if not isinstance(body.get("messages"), list):
        raise RenderError('"messages" must be a list of at least one message')
    system = _system_texts(body.get("system"), dialect)
    messages: list[Json] = []
    for message in _uncleared(body["messages"]) if dialect.clears_system else body["messages"]:
        role, content = message["role"], message["content"]
        if role == "system" and not (traits.inline_system and dialect.late_system_is_turn):
            text = _late_system_text(content, dialect)
            if traits.inline_system:
                messages += _system([text] if text else [], dialect)
            elif text and dialect.tags_late_system and messages:
                _add_note(messages, text)
            elif text:
                system.append(text)
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            messages += _blocks(role, content, dialect, traits)

    tools = _changed_tools(body) if dialect.reads_tool_changes else body.get("tools")
    chat = {
        "messages": _system(system, dialect) + messages,
        "tools": tools and [_tool(tool, dialect) for tool in tools if "input_schema" in tool],
        "tool_choice": _tool_choice(body.get("tool_choice") or {}),
    }
    return chat | _thinking(body, dialect, traits)


def _thinking(body: Json, dialect: Dialect, traits: TemplateTraits) -> Json:
    effort = (body.get("output_config") or {}).get("effort")
    thinking = (body.get("thinking") or {}).get("type")
    if dialect.thinking_sets == "switch":
        # Among the template's arguments, since here the effort does not switch thinking on.
        options: Json = {} if effort is None else {"reasoning_effort": "max" if effort == "xhigh" else effort}
        if thinking is not None and dialect.reasoning_parser:
            options |= dict.fromkeys(("thinking", "enable_thinking"), thinking != "disabled")
        return {"chat_template_kwargs": options}
    if dialect.thinking_sets == "effort" and thinking in ("disabled", "between_tools"):
        effort = traits.least_effort
    return {"reasoning_effort": effort, "chat_template_kwargs": body.get("chat_template_kwargs")}


def _uncleared(messages: list[Json]) -> list[Json]:
    last_user = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=-1)
    return [one for at, one in enumerate(messages) if at >= last_user or one.get("clear_at") != "next_user_message"]


def _system_texts(system: Any, dialect: Dialect) -> list[str]:
    if isinstance(system, str):
        return [system] if (system.strip() if dialect.late_system_is_turn else system) else []
    texts = [block["text"] for block in system or () if block.get("text")]
    return [text for text in texts if not (dialect.skips_billing_block and text.startswith(BILLING_HEADER))]


def _late_system_text(content: Any, dialect: Dialect) -> str:
    texts = _system_texts([text_part(content)] if isinstance(content, str) else content, dialect)
    return dialect.system_separator.join(filter(None, map(str.strip, texts)) if dialect.late_system_is_turn else texts)


def _system(texts: list[str], dialect: Dialect) -> list[Json]:
    return [{"role": "system", "content": dialect.system_separator.join(texts)}] if texts else []


def _add_note(messages: list[Json], text: str) -> None:
    note, previous = f"<system>{text}</system>", messages[-1]
    if previous["role"] == "assistant":
        messages.append({"role": "user", "content": note})
    elif isinstance(previous["content"], list):
        previous["content"] = [*previous["content"], text_part(note)]
    else:
        previous["content"] = f"{previous['content']}\n\n{note}" if previous["content"] else note


def _blocks(role: str, blocks: list[Json], dialect: Dialect, traits: TemplateTraits) -> list[Json]:
    """Tool results become messages of their own."""
    messages: list[Json] = []
    parts: list[Json] = []
    calls: list[Json] = []
    thoughts: list[str] = []
    for block in blocks:
        kind = block["type"]
        if kind == "text":
            if block["text"] or not dialect.skips_empty_text:
                parts.append(text_part(block["text"]))
        elif kind == "tool_use":
            function = {"name": block["name"], "arguments": json.dumps(block.get("input") or {})}
            calls.append({"id": block.get("id"), "type": "function", "function": function})
        elif kind == "tool_result":
            if parts and dialect.tool_results == "in_place":
                messages.append({"role": role, "content": _content(parts)})
                parts = []
            messages += _tool_result(block, dialect)
        elif kind == "thinking":
            if block["thinking"] or dialect.earlier_thinking == "reasoning":
                thoughts.append(block["thinking"])
        elif kind == "image":
            parts.append(_image_part(block))
        elif kind == "search_result" and (text := _search_result_text(block)):
            parts.append(text_part(text))

    message: Json = {"role": role}
    if thoughts and dialect.earlier_thinking != "dropped":
        reasoning = dialect.system_separator.join(thoughts)
        if _passes_reasoning(dialect, traits):
            message["reasoning_content"] = reasoning
        elif dialect.reasoning_parser:
            parts.insert(0, text_part(f"{traits.think_tags[0]}{reasoning}\n{traits.think_tags[1]}"))
    if role == "user" and not parts:
        return messages
    if parts:
        message["content"] = _content(parts)
    if calls:
        message["tool_calls"] = calls
    return [*messages, message]


def _passes_reasoning(dialect: Dialect, traits: TemplateTraits) -> bool:
    if dialect.earlier_thinking == "reasoning" or traits.written_in_code:
        return True
    return dialect.earlier_thinking == "tagged_unless_read" and dialect.reasoning_parser and traits.reads_reasoning


def _content(parts: list[Json]) -> Any:
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts


def _tool_result(block: Json, dialect: Dialect) -> list[Json]:
    message = {"role": "tool", "tool_call_id": block.get("tool_use_id") or "", "content": block.get("content") or ""}
    if isinstance(message["content"], str):
        return [message]
    parts = [part for item in message["content"] if (part := _result_part(item, dialect))]
    if dialect.tool_results == "in_place":
        runs = groupby(parts, key=lambda part: part["type"] == "tool_reference")
        return [message | {"content": _content(list(run))} for _, run in runs] or [message | {"content": ""}]

    text = "\n".join(part["text"] for part in parts if "text" in part)
    references = [part for part in parts if part["type"] == "tool_reference"]
    images = [part for part in parts if part["type"] == "image_url"]
    shown = [{"role": "user", "content": images}] if images else []
    if not references:
        return [message | {"content": text}, *shown]
    if dialect.tool_results == "first_references_apart":
        return [message | {"content": text}, *shown, message | {"content": references}]
    return [message | {"content": [*references, text_part(text)] if text else references}, *shown]


def _result_part(item: Json, dialect: Dialect) -> Json | None:
    kind, in_place = item["type"], dialect.tool_results == "in_place"
    if kind == "text":
        return text_part(item["text"]) if item["text"] or not in_place else None
    if kind == "tool_reference" and dialect.defer_loading != "ignored":
        return {"type": kind, "name": name} if (name := item.get("tool_name") or item.get("name")) else None
    if kind == "search_result" and dialect.reads_search_results:
        return text_part(text) if (text := _search_result_text(item)) else None
    return _image_part(item) if kind == "image" else None


def _image_part(block: Json) -> Json:
    """It keeps the block's source, since making a URL of that would copy the image."""
    return {"type": "image_url", "source": block.get("source")}


def _search_result_text(block: Json) -> str:
    source = block.get("source")
    fields = {
        "Title": block.get("title"),
        "Source": source.get("url") or source.get("text") if isinstance(source, dict) else source,
        "Content": "\n".join(part["text"] for part in block.get("content") or () if part.get("text")),
    }
    return "\n".join(f"{label}: {value}" for label, value in fields.items() if value)


def _changed_tools(body: Json) -> list[Json] | None:
    """The tools after the additions and removals that system messages announce."""
    lists = (one["content"] for one in body["messages"] if one["role"] == "system" and isinstance(one["content"], list))
    changes = [block for blocks in lists for block in blocks if block["type"] in ("tool_addition", "tool_removal")]
    if not changes:
        return body.get("tools")
    tools = {tool["name"]: tool for tool in body.get("tools") or ()}
    removed: dict[str, bool] = {}
    for change in changes:
        definition = change["tool"].get("definition")
        name = (definition or change["tool"])["name"]
        removed[name] = change["type"] == "tool_removal"
        if not removed[name]:
            tools[name] = definition or tools[name] | {"defer_loading": None}
    return [tool for name, tool in tools.items() if not removed.get(name)]


def _tool(tool: Json, dialect: Dialect) -> Json:
    description, schema, strict = tool.get("description"), tool["input_schema"], tool.get("strict")
    function = {
        "name": tool["name"],
        "description": description or "" if dialect.describes_every_tool else description,
        "parameters": schema if "type" in schema else schema | {"type": "object"},
        "strict": {"as_sent": strict, "default_false": bool(strict), "ignored": None}[dialect.messages_strict],
    }
    deferred = {} if tool.get("defer_loading") is None else {"defer_loading": tool["defer_loading"]}
    function = {key: value for key, value in function.items() if value is not None}
    if dialect.defers_on_wrapper:
        return {"type": "function", "function": function} | deferred
    return {"type": "function", "function": function | deferred}


def _tool_choice(choice: Json) -> Any:
    if choice.get("type") == "tool":
        return {"type": "function", "function": {"name": choice["name"]}}
    return "none" if choice.get("type") == "none" else None
