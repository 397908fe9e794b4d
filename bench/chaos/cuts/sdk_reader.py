"""Reads a stream of any chat API with its official SDK, and checks that its events make one well-formed reply."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from bench.chaos.cuts.model import CHAT, MESSAGES, RESPONSES, Json

STREAM_ERRORS = (openai.OpenAIError, anthropic.AnthropicError)
OnPiece = Callable[[str, str], None]
"""Is told "reasoning" or "text", and each piece of it as it arrives."""


class Malformed(Exception):
    """A stream's events contradict each other."""


class Reply(NamedTuple):
    """What must not depend on whether, or where, the stream was cut."""

    reasoning: str
    text: str
    calls: list[tuple[str, Json]]
    ending: str | None
    prompt_tokens: int
    output_tokens: int


class SdkReader:
    """The clients of one server. They never retry."""

    def __init__(self, url: str) -> None:
        self._openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=600)
        self._anthropic = anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0, timeout=600)

    async def aclose(self) -> None:
        await self._openai.close()
        await self._anthropic.close()

    async def read(
        self, route: str, body: Json, headers: dict[str, str] | None = None, on_piece: OnPiece = lambda *_: None
    ) -> Reply:
        """Raises Malformed, or one of STREAM_ERRORS."""
        read = {CHAT: self._chat, MESSAGES: self._message, RESPONSES: self._response}[route]
        try:
            return await read(body, headers, on_piece)
        except (AssertionError, LookupError, RuntimeError, ValueError) as error:
            raise Malformed(f"the SDK cannot put it together: {error!r}") from None

    async def _chat(self, body: Json, headers: dict[str, str] | None, on_piece: OnPiece) -> Reply:
        options: Any = {"stream": True, "stream_options": {"include_usage": True}, "extra_headers": headers}
        state, ids, endings, reasoning = ChatCompletionStreamState(), set(), [], ""
        async for chunk in await self._openai.chat.completions.create(**body, **options):
            state.handle_chunk(chunk)
            ids.add(chunk.id)
            for choice in chunk.choices:
                _require(not endings, "a choice came after the finish reason")
                endings += filter(None, [choice.finish_reason])
                extra = choice.delta.model_extra
                reasoning += (piece := extra.get("reasoning") or extra.get("reasoning_content") or "")
                on_piece("reasoning", piece)
                on_piece("text", choice.delta.content or "")
        whole = state.current_completion_snapshot
        _require(len(ids) == 1 and endings and whole.usage, "it has several ids, or no finish reason or usage")
        message, usage = whole.choices[0].message, whole.usage
        calls = _calls([(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()])
        return Reply(reasoning, message.content or "", calls, endings[0], usage.prompt_tokens, usage.completion_tokens)

    async def _message(self, body: Json, headers: dict[str, str] | None, on_piece: OnPiece) -> Reply:
        named = {key: body[key] for key in ("model", "messages", "max_tokens")}
        framing, arguments = [], {}
        async with self._anthropic.messages.stream(**named, extra_body=body, extra_headers=headers) as stream:
            async for event in stream:
                if event.type == "content_block_delta":
                    _require(framing[-1] == ("content_block_start", event.index), "a delta is outside its block")
                    arguments[event.index] = arguments.get(event.index, "") + getattr(event.delta, "partial_json", "")
                    on_piece("reasoning", getattr(event.delta, "thinking", ""))
                    on_piece("text", getattr(event.delta, "text", ""))
                elif event.type.startswith(("message_", "content_block_")):
                    framing.append((event.type, getattr(event, "index", None)))
            message = await stream.get_final_message()
        blocks, usage = message.content, message.usage
        pairs = [(f"content_block_{step}", index) for index in range(len(blocks)) for step in ("start", "stop")]
        expected = [("message_start", None), *pairs, ("message_delta", None), ("message_stop", None)]
        _require(framing == expected, f"its blocks are not opened and closed in order: {framing}")
        return Reply(
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            _calls([(each.id, each.name, arguments[at]) for at, each in enumerate(blocks) if each.type == "tool_use"]),
            message.stop_reason,
            usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0),
            usage.output_tokens,
        )

    async def _response(self, body: Json, headers: dict[str, str] | None, on_piece: OnPiece) -> Reply:
        events, streamed = [], {}
        async with self._openai.responses.stream(**body, extra_headers=headers) as stream:
            async for event in stream:
                events.append(event)
                if event.type.endswith(".delta"):
                    streamed[event.item_id] = streamed.get(event.item_id, "") + event.delta
                    on_piece("reasoning", event.delta if "reasoning" in event.type else "")
                    on_piece("text", event.delta if "output_text" in event.type else "")
            response = await stream.get_final_response()
        _require([event.sequence_number for event in events] == list(range(len(events))), "its numbering has a gap")
        _require(events[0].response.id == response.id, "its id changed")
        _require_items_framed(events, response.output)
        wholes = {"reasoning": "", "message": "", "function_call": ""}
        for item in response.output:
            whole = item.arguments if item.type == "function_call" else "".join(p.text for p in item.content or ())
            _require(whole == streamed.get(item.id, ""), "an item differs from its deltas")
            wholes[item.type] += whole
        calls = _calls([(c.call_id, c.name, c.arguments) for c in response.output if c.type == "function_call"])
        counts = response.usage.input_tokens, response.usage.output_tokens
        return Reply(wholes["reasoning"], wholes["message"], calls, response.status, *counts)


def _require_items_framed(events: Sequence[Any], items: Sequence[Any]) -> None:
    for index, item in enumerate(items):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        _require({getattr(event, "item_id", None) or event.item.id for event in own} == {item.id}, "an id changed")
        steps = [event.type.rpartition(".")[2] for event in own]
        order = sorted(steps, key=("added", "delta", "done").index)
        # The item, its part and its text or arguments end once each; only the text has no event that begins it.
        is_balanced = steps.count("done") == steps.count("added") + (len(steps) > 2)
        _require(steps == order and is_balanced, f"item {index} is not opened and closed in order: {steps}")


def _calls(calls: list[tuple[str, str, str]]) -> list[tuple[str, Json]]:
    _require(len({call_id for call_id, _, _ in calls if call_id}) == len(calls), "a call has no id of its own")
    return [(name, json.loads(arguments)) for _, name, arguments in calls]


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise Malformed(fault)
