"""DeepSeek-V4's prompt format, which has no Jinja template, as each engine renders it."""

from dataclasses import dataclass

from engine_adapters.chat.conversation import Chat, ContentStyle, merge_system, read_chat
from engine_adapters.chat.deepseek_markup import (
    ASSISTANT,
    BOS,
    END_THINK,
    EOS,
    TEXTS,
    THINK,
    USER,
    calls_text,
    escape_markers,
    to_json,
    tools_text,
)
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.tools import Json
from engine_adapters.engines.dialect import Dialect

_HIGH, _MAX = TEXTS["v4_effort_high"], TEXTS["v4_effort_max"]
_HIGH_BY_DEFAULT = {None: _HIGH, "high": _HIGH, "xhigh": _HIGH, "max": _MAX}
_EFFORTS: dict[str, dict[str | None, str]] = {
    "high_by_default": _HIGH_BY_DEFAULT,
    "medium_as_high": _HIGH_BY_DEFAULT | {"medium": _HIGH},
    "top_only": {"xhigh": _HIGH, "max": _HIGH},
    "preview": {"max": _HIGH},
    "official": {"high": _HIGH, "max": _MAX},
}


@dataclass(frozen=True, slots=True)
class DeepSeekV4:
    """Writes a chat in DeepSeek-V4's format."""

    official_efforts: bool

    def render(self, body: Json, dialect: Dialect, defaults: Json) -> tuple[Chat, list[str]]:
        native = dialect.v4_native
        style = ContentStyle(dialect.v4_part_separator, dialect.v4_result_separator, keeps_bad_arguments=native)
        chat = read_chat(body, dialect, style, defaults, tools_follow_choice=native)
        if native:
            _prepare_native(chat, body)
        elif chat.tools:
            _system_for_tools(chat.messages, dialect)["content"] += tools_text(chat.tools, "v4")

        thinking = _is_thinking(chat.options, dialect)
        keeps_reasoning = bool(chat.tools) or not chat.options.get("drop_thinking", True)
        effort = self._effort_text(chat.options.get("reasoning_effort"), dialect) if thinking else ""
        text = "".join([BOS, effort, *_write(_turns(chat.messages), dialect, thinking, keeps_reasoning)])
        return chat, [text]

    def _effort_text(self, effort: object, dialect: Dialect) -> str:
        table: str = dialect.v4_efforts
        if table == "by_checkpoint":
            table = "official" if self.official_efforts else "preview"
        return _EFFORTS[table].get(effort if isinstance(effort, str) else None, "")


def _is_thinking(options: Json, dialect: Dialect) -> bool:
    if not dialect.reads_enable_thinking:
        return bool(options.get("thinking"))
    if options.get("reasoning_effort") == "none":
        return False
    switches = [options[key] for key in ("thinking", "enable_thinking") if key in options]
    return any(switches) if switches else dialect.v4_thinks_by_default


def _system_for_tools(messages: list[Json], dialect: Dialect) -> Json:
    candidates = {"first_system": messages, "leading_system": messages[:1], "new_system": []}[dialect.v4_tools_on]
    for message in candidates:
        if message["role"] == "system":
            return message
    messages.insert(0, {"role": "system", "content": ""})
    return messages[0]


def _prepare_native(chat: Chat, body: Json) -> None:
    for message in chat.messages:
        for key in ("content", "reasoning_content"):
            if key in message:
                message[key] = escape_markers(message[key])
    chat.messages = merge_system(chat.messages, "\n\n")
    suffix = ""
    if chat.tools:
        functions = [tool["function"] for tool in chat.tools]
        keys = ("name", "description", "parameters")
        suffix += tools_text([{"function": {key: function[key] for key in keys}} for function in functions], "v4")
    if schema := ((body.get("response_format") or {}).get("json_schema") or {}).get("schema"):
        suffix += f"\n\n{TEXTS['v4_schema_head']}{to_json(schema)}"
    if suffix:
        if chat.messages[0]["role"] != "system":
            chat.messages.insert(0, {"role": "system", "content": ""})
        chat.messages[0]["content"] += suffix


def _turns(messages: list[Json]) -> list[Json]:
    """Each run of user and tool messages becomes one user turn."""
    turns: list[Json] = []
    calls: list[Json] = []
    for message in messages:
        if message["role"] not in ("user", "tool"):
            turns.append(message)
            calls = message.get("tool_calls", calls)
        elif turns and turns[-1]["role"] == "user":
            turns[-1]["run"].append(message)
        else:
            turns.append({"role": "user", "run": [message], "calls": calls})
    return turns


def _user_text(run: list[Json], calls: list[Json]) -> str:
    """Results take the order of the calls that they answer; the user's own text stays where it was."""
    if len(run) == 1 and run[0]["role"] == "user":
        return str(run[0]["content"])
    order = {call["id"]: position for position, call in enumerate(calls)}
    results = [message for message in run if message["role"] == "tool"]
    ordered = iter(sorted(results, key=lambda result: order.get(result.get("tool_call_id"), 0)))
    return "\n\n".join(
        f"<tool_result>{next(ordered)['content']}</tool_result>" if message["role"] == "tool" else message["content"]
        for message in run
    )


def _write(turns: list[Json], dialect: Dialect, thinking: bool, keeps_reasoning: bool) -> list[str]:
    last = max((index for index, turn in enumerate(turns) if turn["role"] in ("user", "developer")), default=-1)
    if thinking and not keeps_reasoning and last > 0:
        earlier = [turn for turn in turns[:last] if turn["role"] != "developer"]
        turns, last = earlier + turns[last:], len(earlier)

    parts: list[str] = []
    for index, turn in enumerate(turns):
        role = turn["role"]
        reasons = thinking and (keeps_reasoning or index >= last)
        if role == "assistant":
            if reasons:
                parts += (turn.get("reasoning_content", ""), END_THINK)
            parts.append(turn["content"])
            if "tool_calls" in turn:
                parts.append(calls_text(turn["tool_calls"], "tool_calls", blank_line_if_empty=not dialect.v4_native))
            parts.append(EOS)
            continue
        if role == "user":
            parts += (USER, _user_text(turn["run"], turn["calls"]))
        elif role == "developer":
            parts += (USER, turn["content"])
        elif role == "system":
            parts.append(turn["content"])
        else:
            raise RenderError("a message has a role that DeepSeek-V4 does not know")
        answered = index + 1 == len(turns) or turns[index + 1]["role"] == "assistant"
        if answered and (role != "system" or dialect.v4_answers_system):
            parts += (ASSISTANT, THINK if reasons else END_THINK)
    return parts
