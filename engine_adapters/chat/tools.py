"""Tool definitions as each engine rewrites them. Key order matters: templates print them as JSON."""

from typing import Any

from engine_adapters.engines.dialect import Dialect

Json = dict[str, Any]

_KEYS = ("description", "name", "parameters")
_OPTIONAL_KEYS = ("strict", "defer_loading")


def chat_tools(body: Json, dialect: Dialect, follow_choice: bool) -> list[Json] | None:
    """With `follow_choice`, the choice "none" hides every tool and a named choice hides the others."""
    if not body.get("tools"):
        return None
    functions = [tool["function"] for tool in body["tools"]]
    choice = body.get("tool_choice")
    if follow_choice and choice == "none":
        return None
    if follow_choice and isinstance(choice, dict):
        functions = [function for function in functions if function["name"] == choice["function"]["name"]]
    return [{"type": "function", "function": _function(function, dialect)} for function in functions] or None


def _function(sent: Json, dialect: Dialect) -> Json:
    optional = [key for key in _OPTIONAL_KEYS if sent.get(key) is not None]
    if dialect.tool_shape == "name_first":
        return {"name": sent["name"]} | {key: sent.get(key) for key in (*_KEYS, *optional)}
    if dialect.tool_shape == "as_sent":
        known = [key for key in sent if key in _KEYS or key in optional]
        return {key: sent.get(key) for key in (*known, *_KEYS)}
    return {key: sent.get(key) for key in _KEYS} | {"strict": bool(sent.get("strict"))}
