"""The tools of a /v1/responses request as the plain functions that an engine shows to the model."""

import json
from collections.abc import Iterable, Iterator

from engine_adapters.chat.tools import Json
from engine_adapters.engines.dialect import Dialect

SEARCH_NAME = "tool_search"

_SEARCH_DESCRIPTION = "Search for tools that are not loaded yet and load the matching ones."
_SEARCH_QUERY = {"type": "string", "description": "What to search the available tools for."}
_SEARCH_PARAMETERS = {"type": "object", "properties": {"query": _SEARCH_QUERY}, "required": ["query"]}


def declared_tools(body: Json, dialect: Dialect) -> list[Json]:
    """Those of `tools`, then those of `additional_tools` items, which replace any of the same name in its place."""
    tools: list[Json] = body.get("tools") or []
    if dialect.reads_tool_search and isinstance(body.get("input"), list):
        added = [tool for item in body["input"] if item.get("type") == "additional_tools" for tool in item["tools"]]
        return _merged(tools, added) if added else tools
    return tools


def _merged(tools: list[Json], added: list[Json]) -> list[Json]:
    by_name: dict[object, Json] = {}
    for at, tool in enumerate([*tools, *added]):
        key = (tool.get("type"), tool["name"]) if "name" in tool else at
        if tool.get("type") == "namespace" and key in by_name:
            tool = tool | {"tools": _merged(by_name[key]["tools"], tool["tools"])}
        by_name[key] = tool
    return list(by_name.values())


def functions_of(tools: Iterable[Json], dialect: Dialect, namespace: str | None = None) -> Iterator[Json]:
    """Tools that the engine would run itself, such as web search, are not shown."""
    for tool in tools:
        kind = tool.get("type")
        if kind == "function":
            function: Json = {key: tool.get(key) for key in ("name", "description", "parameters", "strict")}
            if dialect.responses_defer:
                function["defer_loading"] = tool.get("defer_loading")
        elif kind == "custom" and dialect.custom_payload and (namespace is None or dialect.full_custom_tools):
            function = _custom(tool, dialect)
        elif kind == "tool_search" and dialect.reads_tool_search and tool.get("execution") == "client":
            description, parameters = tool.get("description") or _SEARCH_DESCRIPTION, tool.get("parameters")
            function = {"name": SEARCH_NAME, "description": description, "parameters": parameters or _SEARCH_PARAMETERS}
        else:
            if kind == "namespace" and dialect.namespace_separator and namespace is None:
                yield from functions_of(tool["tools"], dialect, tool["name"])
            continue
        function["name"] = full_name(namespace, function["name"], dialect)
        yield function | {"strict": bool(tool.get("strict"))} if dialect.responses_strict_false else function


def full_name(namespace: str | None, name: str, dialect: Dialect) -> str:
    return f"{namespace}{dialect.namespace_separator}{name}" if namespace and dialect.namespace_separator else name


def _custom(tool: Json, dialect: Dialect) -> Json:
    """A tool that takes free text becomes a function of one string."""
    description, grammar = tool.get("description"), tool.get("format") or {}
    if grammar.get("type") == "grammar":
        heading = dialect.grammar_heading.format(grammar.get("syntax") or "lark")
        description = "\n\n".join(filter(None, (description, f"{heading}\n{grammar.get('definition') or ''}")))
    parameters = {
        "type": "object",
        "properties": {"input": {"type": "string", "description": dialect.custom_payload}},
        "required": ["input"],
        "additionalProperties": False,
    }
    deferred = {"defer_loading": tool.get("defer_loading")} if dialect.full_custom_tools else {}
    return {"name": tool["name"], "description": description, "parameters": parameters} | deferred


def search_result(found: list[Json], referable: set[str], dialect: Dialect) -> str | list[Json]:
    """What a `tool_search_output` tells the model: references if the template has those tools, else their JSON."""
    functions = list(functions_of((tool for tool in found if tool.get("type") != "tool_search"), dialect))
    if functions and all(function["name"] in referable for function in functions):
        return [{"type": "tool_reference", "name": function["name"]} for function in functions]
    lines = []
    for function in functions:
        typed = function | {"type": "function"}
        shown = {key: typed[key] for key in ("name", "parameters", "type", "description") if typed[key] is not None}
        lines.append(json.dumps(shown, ensure_ascii=False))
    return "\n".join(lines)
