"""Continues a reply with reasoning, tools or images as a chat completion, so that the next engine parses the rest."""

import secrets
from dataclasses import dataclass, field

from coordinator.core.fleet import Instance
from coordinator.proxy.continuation.chat import reasoning_in
from coordinator.proxy.continuation.chat_writer import ChatApiWriter, ToolCall
from coordinator.proxy.continuation.prefill import Prefill
from coordinator.proxy.continuation.resume import Fields
from coordinator.proxy.continuation.stream_writer import NotContinuable, Original, ReplyUsage
from coordinator.proxy.http import sse
from engine_adapters.apis import CHAT
from engine_adapters.apis.fields import Edits, int_field
from engine_adapters.chat.renderer import ChatRenderer

MAX_HELD_CHARS = 16 << 20
_STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
"""With usage in its first chunk, an engine shows at once whether it has taken the prompt's ids."""
_PARSER_LOST_ITS_PLACE = "the engine's reasoning parser does not begin where its prompt leaves off"


@dataclass
class _CallInProgress:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)

    def ended(self, is_cut_off: bool) -> ToolCall:
        """Some parsers give a call with no arguments as an empty text, which is not JSON."""
        arguments = "".join(self.arguments) or ("" if is_cut_off else "{}")
        return ToolCall(self.id or f"call_{secrets.token_hex(12)}", self.name, arguments)


@dataclass
class _Leg:
    """What one engine has said of the rest. All that is held here is forgotten if that engine fails too."""

    prefill: Prefill
    has_reasoned: bool = False
    doubtful_text: list[str] = field(default_factory=list)
    """Text that came where reasoning was due. Either the reasoning had just ended, or the parser has missed it."""
    calls: list[_CallInProgress] = field(default_factory=list)
    call_at_index: dict[int, _CallInProgress] = field(default_factory=dict)
    text_after_calls: list[str] = field(default_factory=list)
    held_chars: int = 0
    pieces: list[str] = field(default_factory=list)
    """All its output."""
    usage: Fields = field(default_factory=dict)
    counted_pieces: int = 0
    """How many of the pieces that usage covers."""
    finish_reason: str | None = None
    stop_reason: object = None


class ParsedContinuation:
    """Turns the chunks of the chat completion into the events of the client's API, through any number of breaks."""

    api = CHAT

    def __init__(self, original: Original, writer: ChatApiWriter, chat: Fields, renderer: ChatRenderer) -> None:
        """Raises NotContinuable."""
        self._original = original
        self._writer = writer
        self._chat = chat
        self._renderer = renderer
        self._problem: str | None = None
        self._leg = self._new_leg()
        self._leg.finish_reason = writer.finish_reason

    def next_body(self) -> Fields | None:
        """A body that `edits_for` completes, or None if nothing is left to generate. Raises NotContinuable."""
        if self._problem is not None:
            raise NotContinuable(self._problem)
        if self._leg.finish_reason is not None:
            return None
        if self._leg.pieces or self._leg.usage:
            self._leg = self._new_leg()
        original, done_tokens = self._original, len(self._leg.prefill.ids)
        limit = original.api.max_output_tokens(original.body)
        context = original.max_model_len if original.knows_prompt else None
        room = None if context is None else context - original.prompt_tokens
        if any(most is not None and most <= done_tokens for most in (limit, room)):
            return None
        fields = self._chat | _STREAM
        # Only the engine knows its room to the token, and it refuses a limit beyond that.
        if limit is not None and (room is None or limit < room):
            fields["max_tokens"] = limit - done_tokens
        if (least := int_field(original.body, "min_tokens") or 0) > done_tokens:
            fields["min_tokens"] = least - done_tokens
        return fields

    def edits_for(self, instance: Instance) -> Edits:
        """Raises NotContinuable."""
        return self._leg.prefill.edits_for(instance)

    def translate(self, events: bytes) -> bytes:
        """Raises NotContinuable, and then the client is to get none of them."""
        try:
            return b"".join([self._absorb(sse.payload(event)) for event in sse.each_event(events)])
        except NotContinuable as why:
            self._problem = str(why)
        except (LookupError, TypeError, AttributeError):
            self._problem = "the next engine's events have an unexpected form"
        raise NotContinuable(self._problem)

    def last_events(self) -> bytes:
        leg, writer = self._leg, self._writer
        finish_reason, events = leg.finish_reason or "length", b""
        if writer.finish_reason is None:
            events += writer.delta("".join(leg.doubtful_text), None, None) if leg.doubtful_text else b""
            cut_off = leg.calls[-1] if leg.calls and finish_reason == "length" else None
            events += writer.calls([call.ended(call is cut_off) for call in leg.calls])
            events += writer.delta("".join(leg.text_after_calls), finish_reason, leg.stop_reason)
        return events + writer.end(finish_reason, leg.stop_reason, self.usage())

    def usage(self) -> ReplyUsage:
        leg, original = self._leg, self._original
        prompt_tokens, prefilled = original.prompt_tokens, len(leg.prefill.ids)
        if (counted := int_field(leg.usage, "prompt_tokens")) is not None and counted > prefilled:
            prompt_tokens = counted - prefilled
        new_tokens = int_field(leg.usage, "completion_tokens") or 0
        if uncounted := "".join(leg.pieces[leg.counted_pieces :]):
            new_tokens += len(original.encode(uncounted))
        details = leg.usage.get("prompt_tokens_details")
        cached = int_field(details, "cached_tokens") if isinstance(details, dict) else None
        return ReplyUsage(prompt_tokens, prefilled + new_tokens, None if cached is None else min(cached, prompt_tokens))

    def _new_leg(self) -> _Leg:
        return _Leg(Prefill(self._original, self._chat, self._renderer, self._writer.sent))

    def _absorb(self, chunk: Fields) -> bytes:
        leg = self._leg
        usage, given = chunk.get("usage"), leg.prefill.given_tokens
        if usage and given and usage.get("prompt_tokens", given) != given:
            raise NotContinuable("the next engine ignored the token ids that it was given")
        events = self._take_choice(chunk["choices"][0]) if chunk.get("choices") and leg.finish_reason is None else b""
        if isinstance(usage, dict):
            leg.usage, leg.counted_pieces = usage, len(leg.pieces)
        return events

    def _take_choice(self, choice: Fields) -> bytes:
        leg = self._leg
        delta, events = choice.get("delta") or {}, b""
        if reasoning := reasoning_in(delta):
            events += self._take_reasoning(reasoning)
        if text := delta.get("content"):
            events += self._take_text(text)
        for piece in delta.get("tool_calls") or ():
            self._take_call(piece)
        if choice.get("finish_reason"):
            marks = leg.prefill.marks
            if marks and marks.closing.strip() in "".join(leg.doubtful_text):
                raise NotContinuable(_PARSER_LOST_ITS_PLACE)
            leg.finish_reason = str(choice["finish_reason"])
            leg.stop_reason = choice.get("stop_reason", choice.get("matched_stop"))
        return events

    def _take_reasoning(self, reasoning: str) -> bytes:
        leg = self._leg
        if leg.prefill.text and not leg.pieces and (leg.prefill.marks or leg.prefill.text.strip()):
            raise NotContinuable(_PARSER_LOST_ITS_PLACE)
        leg.has_reasoned = True
        leg.pieces.append(reasoning)
        self._writer.sent.add_reasoning(reasoning)
        return self._writer.reasoning(reasoning)

    def _take_text(self, text: str) -> bytes:
        leg = self._leg
        leg.pieces.append(text)
        if leg.calls:
            self._hold(leg.text_after_calls, text)
        elif leg.prefill.reasoning and not leg.prefill.text and not leg.has_reasoned:
            self._hold(leg.doubtful_text, text)
        else:
            self._writer.sent.add_text(text)
            return self._writer.delta(text, None, None)
        return b""

    def _take_call(self, piece: Fields) -> None:
        leg, index, function = self._leg, piece.get("index") or 0, piece.get("function") or {}
        call_id, name = piece.get("id") or "", function.get("name") or ""
        call = leg.call_at_index.get(index)
        # An index can come again, with a name and a new id. The engines' own Messages routes take that for a new call.
        if call is None or (call.name and name and call_id not in ("", call.id)):
            leg.calls.append(call := _CallInProgress())
            leg.call_at_index[index] = call
        call.id, call.name = call.id or call_id, call.name or name
        leg.pieces.append(arguments := function.get("arguments") or "")
        self._hold(call.arguments, arguments)

    def _hold(self, held: list[str], piece: str) -> None:
        held.append(piece)
        self._leg.held_chars += len(piece) + 1
        if self._leg.held_chars > MAX_HELD_CHARS:
            raise NotContinuable("its tool calls are too long to hold")
