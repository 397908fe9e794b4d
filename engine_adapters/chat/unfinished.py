"""The beginning of a reply, written back as the model wrote it before an engine's parser took it apart.

The marks around reasoning are read off the model's own chat format, so no model is known here by name.
"""

import contextlib
import re
from dataclasses import replace
from typing import NamedTuple

from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.chat.tools import Json
from engine_adapters.engines.dialect import Dialect

_REASONING, _TEXT = "SampleReasoning", "SampleText"
_around_reasoning = re.compile(f"(.*?){_REASONING}(.+?){_TEXT}", re.DOTALL).match


class ReasoningMarks(NamedTuple):
    """What a model writes around its reasoning."""

    opening: str
    """Empty if the prompt has already opened it."""
    closing: str

    def written(self, reasoning: str, text: str) -> str:
        """The reasoning stays open until there is text."""
        start = _joined(self.opening, reasoning)
        if not text:
            return start
        # If the text is only part of the white space after the mark, the model has yet to write the rest.
        is_within_mark = self.closing.startswith(self.closing.rstrip() + text)
        closing = self.closing.rstrip() if is_within_mark else self.closing
        return _joined(_joined(start, closing) if reasoning else start + closing, text)

    def may_precede(self, text: str) -> bool:
        """Whether the text begins with the white space after the marks. A parser may leave no more of empty ones."""
        after = self.closing.removeprefix(self.closing.rstrip())
        return bool(after) and (text.startswith(after) or after.startswith(text))


def outline(messages: list[Json]) -> list[Json]:
    """The same turns and tool calls, with nothing said in them. It is cheap to render and to send."""
    turns = []
    for message in messages:
        turn = {"role": message["role"], "content": "."}
        if message.get("tool_call_id") is not None:
            turn["tool_call_id"] = message["tool_call_id"]
        if calls := message.get("tool_calls"):
            turn["tool_calls"] = [
                {"id": call.get("id"), "type": "function", "function": call["function"] | {"arguments": "{}"}}
                for call in calls
            ]
        turns.append(turn)
    return turns


def reasoning_marks(renderer: ChatRenderer, chat: Json, dialect: Dialect) -> ReasoningMarks | None:
    """For the reply to this chat; None if the model's format does not show them. Raises RenderError."""
    prompt = renderer.chat_text(chat, dialect)
    stem = prompt.rstrip()
    reply = {"role": "assistant", "reasoning_content": _REASONING, "content": _TEXT}
    with contextlib.suppress(RenderError):
        answered = chat | {"messages": [*chat["messages"], reply]}
        whole = renderer.chat_text(answered, replace(dialect, reopens_final_assistant=False))
        if whole.startswith(stem) and (found := _around_reasoning(whole, len(stem))) and found[2].strip():
            return ReasoningMarks(found[1].removeprefix(prompt[len(stem) :]), found[2])
    # Some templates never print reasoning. The usual tags are trusted only if they are tokens of this model.
    opening, closing = renderer.traits(dialect).think_tags
    if renderer.tokenizer.token_to_id(closing) is None:
        return None
    return ReasoningMarks("" if stem.endswith(opening.strip()) else opening, closing)


def continuing(chat: Json, final: Json) -> Json:
    """The fields that make an engine go on with `final`, an assistant's message."""
    messages = [*chat["messages"], {"role": "assistant", **final}]
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def renders_as(renderer: ChatRenderer, chat: Json, final: Json, dialect: Dialect, written: str) -> bool:
    """Whether an engine that goes on with `final` would have exactly the chat's prompt and then `written`."""
    try:
        prompt = renderer.chat_text(chat, dialect)
        return renderer.chat_text(chat | continuing(chat, final), dialect) == prompt + written
    except RenderError:
        return False


def _joined(left: str, right: str) -> str:
    """Some parsers leave the white space beside a mark in what they return, and others take it off."""
    shared = min(len(left) - len(left.rstrip()), len(right) - len(right.lstrip()))
    while shared and not left.endswith(right[:shared]):
        shared -= 1
    return left + right[shared:]
