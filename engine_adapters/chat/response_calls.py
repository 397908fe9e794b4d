"""A chat's function call as the item of /v1/responses that it stands for: the reverse of `response_tools`."""

import json
from collections.abc import Iterator
from typing import Any

from engine_adapters.chat.response_tools import SEARCH_NAME, declared_tools, full_name
from engine_adapters.chat.tools import Json
from engine_adapters.engines.dialect import Dialect


def call_item(body: Json, dialect: Dialect, name: str, arguments: str) -> Json:
    """The item's type, and the fields that say what is called with what."""
    for namespace, tool in _callable_tools(body, dialect):
        if tool.get("type") == "tool_search" and name == SEARCH_NAME and dialect.reads_tool_search:
            return {"type": "tool_search_call", "execution": "client", "arguments": _object(arguments)}
        if "name" in tool and full_name(namespace, tool["name"], dialect) == name:
            called = {"name": tool["name"]} | ({"namespace": namespace} if namespace else {})
            if tool.get("type") != "custom":
                return {"type": "function_call", **called, "arguments": arguments}
            text = _object(arguments).get("input")
            return {"type": "custom_tool_call", **called, "input": text if isinstance(text, str) else arguments}
    return {"type": "function_call", "name": name, "arguments": arguments}


def _callable_tools(body: Json, dialect: Dialect) -> Iterator[tuple[str | None, Json]]:
    """Each with its namespace. Those that a search has found are among them."""
    items = body["input"] if isinstance(body.get("input"), list) else ()
    found = [tool for item in items if item.get("type") == "tool_search_output" for tool in item.get("tools") or ()]
    for tool in (*declared_tools(body, dialect), *found):
        if tool.get("type") == "namespace":
            yield from ((tool["name"], member) for member in tool["tools"])
        else:
            yield None, tool


def _object(arguments: str) -> dict[str, Any]:
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}
