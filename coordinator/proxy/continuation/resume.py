"""Continues a plain-text reply on another rank, as a completion of the prompt's ids and the output's."""

import json
from collections.abc import Callable
from typing import Any

from coordinator.core.fleet import Instance
from coordinator.proxy.continuation.stream_writers import NotContinuable, StreamWriter, Usage, wrapper_for
from coordinator.proxy.http import sse
from engine_adapters import reply_fields, request_fields
from engine_adapters.profile import Route

Fields = dict[str, Any]

SPARE_CONTEXT_TOKENS = 64
"""SGLang refuses a limit that fills the context exactly, or that leaves no room for speculative tokens."""

_OBSTACLES = {
    "structured output": (
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("structural_tag", "json_schema", "regex", "ebnf", "output_format"),
    ),
    "log probabilities": ("top_logprobs", "return_logprob", "return_token_ids", "return_hidden_states"),
    "beam search": ("use_beam_search",),
    "its prompt echoed": ("echo",),
    "a suffix": ("suffix",),
    "a logits processor": ("logits_processors", "custom_logit_processor"),
}
_CARRIED_OVER = (
    *("model", "user", "priority", "cache_salt", "extra_key", "lora_path", "vllm_xargs"),
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "allowed_token_ids", "bad_words"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop", "stop_token_ids", "stop_regex", "ignore_eos", "include_stop_str_in_output", "no_stop_trim"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
)


def obstacle(route: Route, body: Fields, instance: Instance) -> str | None:
    """Why a request's output cannot be continued as plain text, if it cannot."""
    if route == "other":
        return "it is not generated text"
    if request_fields.has_several_choices(route, body):
        return "it has several choices"
    body = request_fields.flattened(route, body)
    if body.get("seed") is not None or body.get("sampling_seed") is not None:
        return "it has a seed"
    if any(body.get(key) is not None and body[key] is not False for key in ("logprobs", "prompt_logprobs")):
        return "it asks for log probabilities"
    if (body.get("tools") or body.get("functions")) and body.get("tool_choice") not in ("none", {"type": "none"}):
        return "it has tools"
    if _format_of(body) not in (None, "text"):
        return "it asks for structured output"
    if instance.output_parsers and route != "completions":
        return "the engine parses reasoning out of its output"
    return next((f"it asks for {what}" for what, keys in _OBSTACLES.items() if any(map(body.get, keys))), None)


def _format_of(body: Fields) -> object:
    holders = (body.get("text"), body.get("output_config"))
    formats = [body.get("response_format"), *(each.get("format") for each in holders if isinstance(each, dict))]
    return next((each.get("type") for each in formats if isinstance(each, dict)), None)


class Continuation:
    """The output so far, and the request for the rest of it. One object lasts through any number of breaks."""

    def __init__(
        self, route: Route, body: Fields, prompt_ids: list[int], encode: Callable[[str], list[int]], text: str
    ) -> None:
        self._route = route
        self._body = request_fields.flattened(route, body)
        self._prompt_ids = prompt_ids
        self._encode = encode
        self._texts: list[str] = []
        self._unencoded = [text]
        self._output_ids: list[int] = []
        self._new_tokens: int | None = None
        self._cached_tokens: int | None = None
        self.finish_reason: str | None = None
        self._stop_reason: object = None

    def next_body(self, streamed: bool, max_model_len: int | None) -> Fields | None:
        """A body for /v1/completions, or None if nothing is left to generate."""
        self._settle()
        if self.finish_reason is not None:
            return None
        body, done_tokens = self._body, len(self._output_ids)
        ids = self._prompt_ids + self._output_ids
        wanted = request_fields.max_output_tokens(self._route, body)
        limits = [] if wanted is None else [wanted - done_tokens]
        if max_model_len is not None:
            room = max_model_len - len(ids)
            limits.append(room if limits else room - min(SPARE_CONTEXT_TOKENS, room // 2))
        if limits and min(limits) <= 0:
            return None
        fields = {key: body[key] for key in _CARRIED_OVER if body.get(key) is not None}
        fields |= {"prompt": ids, "max_tokens": min(limits, default=None)}
        if isinstance(body.get("rid"), str):
            fields["rid"] = body["rid"]
        if body.get("stop_sequences"):
            fields["stop"] = body["stop_sequences"]
        least = request_fields.int_field(body, "min_new_tokens" if self._route == "generate" else "min_tokens") or 0
        if least > done_tokens:
            fields["min_tokens"] = least - done_tokens
        return fields | ({"stream": True, "stream_options": {"include_usage": True}} if streamed else {})

    def absorb(self, completion: Fields) -> str | None:
        """Takes a completion, or a chunk of one, and returns its text; None if it has no choice."""
        if isinstance(usage := completion.get("usage"), dict):
            self._new_tokens = request_fields.int_field(usage, "completion_tokens")
            if isinstance(details := usage.get("prompt_tokens_details"), dict):
                self._cached_tokens = request_fields.int_field(details, "cached_tokens")
        match completion:
            case {"choices": [{"text": str(text), **choice}]} if self.finish_reason is None:
                self._unencoded.append(text)
                self._stop_reason = choice.get("stop_reason", choice.get("matched_stop"))
                finished = choice.get("finish_reason") and self._stop_reason != "recomputed"
                self.finish_reason = str(choice["finish_reason"]) if finished else None
                return text
        return None

    def _settle(self) -> None:
        text = "".join(self._unencoded)
        self._texts.append(text)
        self._output_ids += self._encode(text) if text else []
        self._unencoded = []
        self._new_tokens = None

    def _result(self) -> tuple[str, str, object, Usage]:
        if self._new_tokens is None:
            self._settle()
        prompt_tokens = len(self._prompt_ids)
        cached = None if self._cached_tokens is None else min(self._cached_tokens, prompt_tokens)
        usage = Usage(prompt_tokens, len(self._output_ids) + (self._new_tokens or 0), cached)
        return "".join(self._texts + self._unencoded), self.finish_reason or "length", self._stop_reason, usage


class StreamContinuation(Continuation):
    def __init__(
        self, route: Route, body: Fields, prompt_ids: list[int], encode: Callable[[str], list[int]], transcript: bytes
    ) -> None:
        events = [fields for fields in map(sse.payload, sse.each_event(transcript)) if fields]
        self._wrapper: StreamWriter = wrapper_for(route, body, events, encode)
        super().__init__(route, body, prompt_ids, encode, self._wrapper.sent_text)
        self.finish_reason = self._wrapper.finish_reason

    def translate(self, events: bytes) -> bytes:
        """From the events of the completion to those of the caller's API."""
        translated = []
        for event in sse.each_event(events):
            if reply_fields.ends_stream(event):
                continue
            if (text := self.absorb(sse.payload(event))) is not None:
                translated.append(self._wrapper.delta(text, self.finish_reason, self._stop_reason))
        return b"".join(translated)

    def last_events(self) -> bytes:
        unsent_finish = b"" if self.finish_reason else self._wrapper.delta("", "length", None)
        return unsent_finish + self._wrapper.end(*self._result())


class WholeContinuation(Continuation):
    """For a completion or chat reply that is not streamed, and that its decode instance gave back half done."""

    def __init__(
        self, route: Route, body: Fields, prompt_ids: list[int], encode: Callable[[str], list[int]], reply: bytes
    ) -> None:
        try:
            self._reply = json.loads(reply)
            (self._choice,) = self._reply["choices"]
            self._holder, self._key = (
                (self._choice["message"], "content") if route == "chat" else (self._choice, "text")
            )
            text = "".join([self._holder[self._key] or ""])
        except (ValueError, LookupError, TypeError):
            raise NotContinuable("the reply has an unexpected form") from None
        super().__init__(route, body, prompt_ids, encode, text)

    def whole_reply(self) -> bytes:
        text, finish_reason, stop_reason, usage = self._result()
        self._holder[self._key] = text
        self._choice.update(finish_reason=finish_reason, stop_reason=stop_reason)
        return json.dumps(self._reply | {"usage": usage.openai()}).encode()
