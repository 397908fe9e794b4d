"""Tool definitions as each engine rewrites them. Key order matters: templates print them as JSON."""

from typing import Any

from engine_adapters.engines.dialect import Dialect

Json = dict[str, Any]

_KEYS = ("description", "name", "parameters")
_OPTIONAL_KEYS = ("strict", "defer_loading")


def chat_tools(body: Json, dialect: Dialect, follow_choice: bool) -> list[Json] | None:
    """With `follow_choice`, the choice "none" hides every tool and a named choice hides the others."""
    tools = body.get("tools")
    if not tools:
        return [] if tools == [] and not dialect.tools_follow_choice else None
    choice = body.get("tool_choice")
    if follow_choice and choice == "none":
        return None
    if follow_choice and isinstance(choice, dict):
        tools = [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
    return [_tool(tool, dialect) for tool in tools] or None


def _tool(sent: Json, dialect: Dialect) -> Json:
    function = _function(sent["function"], dialect)
    tool: Json = {"type": "function", "function": function}
    deferred = sent.get("defer_loading")
    if dialect.defer_loading == "always" or (dialect.defer_loading == "if_set" and deferred is not None):
        tool["defer_loading"] = deferred
        if deferred is not None:
            function.setdefault("defer_loading", deferred)
    return tool


def _function(sent: Json, dialect: Dialect) -> Json:
    known = _OPTIONAL_KEYS[:1] if dialect.defer_loading == "ignored" else _OPTIONAL_KEYS
    optional = [key for key in known if sent.get(key) is not None]
    if dialect.tool_shape == "name_first":
        return {"name": sent["name"]} | {key: sent.get(key) for key in (*_KEYS, *optional)}
    if dialect.tool_shape == "as_sent":
        in_order = [key for key in sent if key in _KEYS or key in optional]
        return {key: sent.get(key) for key in (*in_order, *_KEYS)}
    return {key: sent.get(key) for key in _KEYS} | {"strict": False} | {key: sent[key] for key in optional}
