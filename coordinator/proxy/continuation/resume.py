"""Continues a plain-text reply on another rank, as a completion of the prompt's ids and the output's."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

from coordinator.core.fleet import Instance
from coordinator.proxy.continuation.chat import reasoning_in
from coordinator.proxy.continuation.chat_body import CARRIED_OVER
from coordinator.proxy.continuation.stream_writer import NotContinuable, Original, ReplyUsage, StreamWriter
from coordinator.proxy.http import sse
from engine_adapters.apis import COMPLETIONS
from engine_adapters.apis.fields import Body, Edits, int_field
from engine_adapters.profile import Route

Fields = dict[str, Any]

SPARE_CONTEXT_TOKENS = 64
"""SGLang refuses a limit that fills the context exactly, or that leaves no room for speculative tokens."""

_FROM_THE_MODEL = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def with_sampling_defaults(route: Route, body: Fields, instance: Instance, generation_config: Body) -> Fields:
    """Writes out the settings that the engine chose for this route, where its completions would choose others."""
    if (defaults := instance.profile.own_sampling_defaults.get(route)) is None:
        return body
    models = generation_config if instance.uses_model_sampling else {}
    defaults = {**defaults, **{key: models[key] for key in _FROM_THE_MODEL if models.get(key) is not None}}
    return body | {key: value for key, value in defaults.items() if body.get(key) is None}


class Continuation:
    """The output so far, and the request for the rest of it. One object lasts through any number of breaks."""

    api = COMPLETIONS
    _reply_form: ClassVar[Fields] = {}

    def __init__(self, original: Original, text: str, ids: Sequence[int] = ()) -> None:
        """`ids` are those of the text, if the engine gave them."""
        self._settings = original.api.sampling(original.body)
        self._max_tokens = original.api.max_output_tokens(original.body)
        self._max_model_len = original.max_model_len
        self._prompt_ids = original.prompt_ids
        self._encode = original.encode
        self._texts = [text] if ids else []
        self._unencoded = [] if ids else [text]
        self._output_ids = list(ids)
        self._new_tokens: int | None = None
        self._cached_tokens: int | None = None
        self.finish_reason: str | None = None
        self._stop_reason: object = None

    def next_body(self) -> Fields | None:
        """A body for /v1/completions, or None if nothing is left to generate."""
        self._encode_new_text()
        if self.finish_reason is not None:
            return None
        settings, done_tokens = self._settings, len(self._output_ids)
        ids = self._prompt_ids + self._output_ids
        limits = [] if self._max_tokens is None else [self._max_tokens - done_tokens]
        if self._max_model_len is not None:
            room = self._max_model_len - len(ids)
            limits.append(room if limits else room - min(SPARE_CONTEXT_TOKENS, room // 2))
        if limits and min(limits) <= 0:
            return None
        fields = {key: settings[key] for key in CARRIED_OVER if settings.get(key) is not None}
        fields |= {"prompt": ids, "max_tokens": min(limits, default=None)}
        if isinstance(settings.get("rid"), str):
            fields["rid"] = settings["rid"]
        least = int_field(settings, "min_tokens") or 0
        if least > done_tokens:
            fields["min_tokens"] = least - done_tokens
        return fields | self._reply_form

    def edits_for(self, instance: Instance) -> Edits:
        """Every engine takes the same completion."""
        return {}

    def absorb(self, completion: Fields) -> str | None:
        """Takes a completion, or a chunk of one, and returns its text; None if it has no choice."""
        if isinstance(usage := completion.get("usage"), dict):
            self._new_tokens = int_field(usage, "completion_tokens")
            if isinstance(details := usage.get("prompt_tokens_details"), dict):
                self._cached_tokens = int_field(details, "cached_tokens")
        match completion:
            case {"choices": [{"text": str(text), **choice}]} if self.finish_reason is None:
                self._unencoded.append(text)
                self._stop_reason = choice.get("stop_reason", choice.get("matched_stop"))
                finished = choice.get("finish_reason") and self._stop_reason != "recomputed"
                self.finish_reason = str(choice["finish_reason"]) if finished else None
                return text
        return None

    def usage(self) -> ReplyUsage:
        """Of the whole reply so far."""
        if self._new_tokens is None:
            self._encode_new_text()
        prompt_tokens = len(self._prompt_ids)
        cached = None if self._cached_tokens is None else min(self._cached_tokens, prompt_tokens)
        return ReplyUsage(prompt_tokens, len(self._output_ids) + (self._new_tokens or 0), cached)

    def _encode_new_text(self) -> None:
        text = "".join(self._unencoded)
        self._texts.append(text)
        self._output_ids += self._encode(text) if text else []
        self._unencoded = []
        self._new_tokens = None


class StreamContinuation(Continuation):
    """For a stream that broke: it turns the events of the completion into those of the client's API."""

    _reply_form: ClassVar[Fields] = {"stream": True, "stream_options": {"include_usage": True}}

    def __init__(self, original: Original, writer: StreamWriter) -> None:
        super().__init__(original, writer.sent_text, writer.sent_ids)
        self._writer = writer
        self.finish_reason = self._writer.finish_reason

    def translate(self, events: bytes) -> bytes:
        translated = []
        for event in sse.each_event(events):
            if (text := self.absorb(sse.payload(event))) is not None:
                translated.append(self._writer.delta(text, self.finish_reason, self._stop_reason))
        return b"".join(translated)

    def last_events(self) -> bytes:
        unsent_finish = b"" if self.finish_reason else self._writer.delta("", "length", None)
        return unsent_finish + self._writer.end(self.finish_reason or "length", self._stop_reason, self.usage())


class WholeContinuation(Continuation):
    """For a completion or chat reply that is not streamed, and that its decode instance gave back half done."""

    def __init__(self, original: Original, reply: bytes) -> None:
        try:
            self._reply = json.loads(reply)
            (self._choice,) = self._reply["choices"]
            self._holder, self._key = (
                (self._choice["message"], "content") if "message" in self._choice else (self._choice, "text")
            )
            text = "".join([self._holder[self._key] or ""])
        except (ValueError, LookupError, TypeError):
            raise NotContinuable("the reply has an unexpected form") from None
        # An engine may have a reasoning parser without our knowing.
        if "message" in self._choice and (reasoning_in(self._holder) or not text):
            raise NotContinuable("it may not be plain text")
        super().__init__(original, text)

    def whole_reply(self) -> bytes:
        self._holder[self._key] = "".join(self._texts + self._unencoded)
        self._choice.update(finish_reason=self.finish_reason or "length", stop_reason=self._stop_reason)
        return json.dumps(self._reply | {"usage": self.usage().openai()}).encode()
