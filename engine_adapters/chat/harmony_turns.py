"""Requests as the Harmony messages that engines make of them for gpt-oss."""

from typing import Any, NamedTuple

from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.response_tools import declared_tools
from engine_adapters.chat.responses import call_arguments, effort_of, input_items, reasoning_text
from engine_adapters.chat.tools import Json
from engine_adapters.engines.dialect import Dialect

INSTRUCTIONS = "# Instructions\n\n"


class Turn(NamedTuple):
    """One Harmony message; its texts are tokenized one by one."""

    author: str
    texts: list[str]
    channel: str | None = None
    recipient: str | None = None


class HarmonyChat(NamedTuple):
    """What goes into the system and developer messages of a Harmony prompt, and the turns that follow them."""

    effort: str | None
    instructions: str | None
    functions: list[Json]
    has_developer: bool
    turns: list[Turn]


def from_chat(body: Json, dialect: Dialect) -> HarmonyChat:
    instructions, messages = _leading_instructions(body["messages"])
    names = {call.get("id"): call["function"]["name"] for one in messages for call in one.get("tool_calls") or ()}
    turns = [turn for message in messages for turn in _chat_turns(message, names, dialect)]
    functions = [tool["function"] for tool in body.get("tools") or ()]
    has_developer = bool(instructions or functions)
    return HarmonyChat(body.get("reasoning_effort"), instructions, functions, has_developer, _unreasoned(turns))


def from_responses(body: Json, dialect: Dialect) -> HarmonyChat:
    items, instructions = input_items(body, dialect), body.get("instructions")
    functions = [tool for tool in declared_tools(body, dialect) if tool.get("type") == "function"]
    plain = dialect.harmony_items == "plain"
    if instructions is None and not plain:
        instructions, items = _leading_instructions(items)
    names: dict[str, str] = {}
    turns = []
    for item in items:
        kind = item.get("type") or "message"
        if kind in ("function_call", "custom_tool_call"):
            names[item["call_id"]] = item["name"]
            turns.append(_call(item["name"], call_arguments(item) or ("{}" if plain else "")))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            turns.append(_result(names[item["call_id"]], item["output"], dialect))
        elif kind in ("message", "reasoning"):
            turns += [_plain_turn(item, dialect)] if plain else _channelled_turns(item, dialect)
        else:
            raise RenderError("an input item is of a type that is not rendered here")
    kept = _unreasoned_once_answered(turns) if plain else _unreasoned(turns)
    return HarmonyChat(
        effort_of(body, dialect), instructions, functions, plain or bool(instructions or functions), kept
    )


def _leading_instructions(messages: list[Json]) -> tuple[str | None, list[Json]]:
    if messages and messages[0].get("role") in ("system", "developer"):
        return "".join(_texts(messages[0].get("content"))), messages[1:]
    return None, messages


def _texts(content: Any) -> list[str]:
    return [part.get("text", "") for part in content] if isinstance(content, list) else [content or ""]


def _call(name: str, arguments: str) -> Turn:
    return Turn("assistant", [arguments], "commentary json", f"functions.{name}")


def _result(name: str, content: Any, dialect: Dialect) -> Turn:
    author, texts = f"functions.{name}", ["".join(_texts(content))]
    if dialect.harmony_items == "plain":
        return Turn(author, texts)
    if dialect.harmony_result_channel_first:
        return Turn(author, texts, "commentary to=assistant")
    return Turn(author, texts, "commentary", "assistant")


def _chat_turns(message: Json, names: dict[str, str], dialect: Dialect) -> list[Turn]:
    role, texts = message["role"], _texts(message.get("content"))
    if role == "tool":
        return [_result(names.get(message.get("tool_call_id", ""), ""), message.get("content"), dialect)]
    if role in ("system", "developer"):
        return [Turn("developer", [INSTRUCTIONS + "".join(texts)])]
    if role != "assistant":
        return [Turn(role, texts)]
    reasoning = message.get("reasoning_content") if message.get("reasoning") is None else message["reasoning"]
    thought = [Turn(role, [reasoning], "analysis")] if reasoning else []
    if not message.get("tool_calls"):
        return [*thought, Turn(role, texts, "final")] if texts and texts[0] else thought
    said = [Turn(role, ["".join(texts)], "commentary")] if any(texts) else []
    functions = [call["function"] for call in message["tool_calls"]]
    return said + thought + [_call(function["name"], function.get("arguments") or "") for function in functions]


def _channelled_turns(item: Json, dialect: Dialect) -> list[Turn]:
    texts = _texts(item.get("content"))
    if item.get("type") == "reasoning":
        if item.get("content"):
            return [Turn("assistant", ["\n".join(texts)], "analysis")]
        return [Turn("assistant", [""])] if dialect.harmony_keeps_empty_reasoning else []
    if item["role"] in ("system", "developer"):
        return [Turn("developer", [INSTRUCTIONS + "".join(texts)])] if any(texts) else []
    return [Turn(item["role"], texts, "final" if item["role"] == "assistant" else None)]


def _plain_turn(item: Json, dialect: Dialect) -> Turn:
    if item.get("type") == "reasoning":
        return Turn("assistant", [reasoning_text(item, dialect)], "analysis")
    role, texts = item["role"], _texts(item.get("content"))
    if role == "system":
        return Turn("developer", [f"Instructions:\n{text}" for text in texts[:1]] + texts[1:])
    phase = item.get("phase") if role == "assistant" else None
    return Turn(role, texts, phase and ("final" if phase == "final_answer" else "commentary"))


def _unreasoned(turns: list[Turn]) -> list[Turn]:
    """Without the reasoning that comes before the last answer."""
    return _without_analysis_before(
        max((at for at, turn in enumerate(turns) if turn.channel == "final"), default=0), turns
    )


def _unreasoned_once_answered(turns: list[Turn]) -> list[Turn]:
    """The Harmony library's own rule: if the assistant last gave an answer, reasoning before its first one goes."""
    channels = [turn.channel for turn in turns if turn.author == "assistant"]
    if channels[-1:] != ["final"]:
        return turns
    return _without_analysis_before(next(at for at, turn in enumerate(turns) if turn.channel == "final"), turns)


def _without_analysis_before(end: int, turns: list[Turn]) -> list[Turn]:
    return [turn for at, turn in enumerate(turns) if at >= end or turn.channel != "analysis"]
