"""What routing and forwarding ask of a client API. The defaults are the conventions of OpenAI's completions.

Replies are searched as bytes where parsing them would cost too much. A quoted key followed by a colon cannot occur
inside a JSON string, where quotes are escaped, so generated text cannot pose as a field. An object can, such as a
response's echoed `metadata` or the `input` of a message's tool call.
"""

import re
import secrets
from typing import Any, ClassVar

from engine_adapters.apis import error_events
from engine_adapters.apis.fields import REMOVE, Body, Edits, int_field, is_true
from engine_adapters.chat.tools import Json
from engine_adapters.chat.traits import TemplateTraits
from engine_adapters.engines.dialect import Dialect
from engine_adapters.profile import Route

_MAX_TOKENS_KEYS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")

_number = re.compile(rb"\s*:\s*\[?(\d{1,12})").match
_done = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE).search
_finish_reason = re.compile(rb'"finish_reason"\s*:\s*["{]').search


class Api:
    """One client API: where its requests and replies keep what the router needs, and the shape of its errors."""

    route: ClassVar[Route]
    path: ClassVar[str]
    generates: ClassVar[bool] = True

    is_chat: ClassVar[bool] = False
    """Whether the prompt goes through the model's chat template."""
    text_key: ClassVar[str | None] = None
    """The field that holds the prompt as plain text, or a batch of such."""
    ids_key: ClassVar[str | None] = None
    """The field that holds the prompt as token ids, or a batch of such."""
    id_key: ClassVar[str] = "rid"
    """The field in which a client can name its request to the engine."""
    media_keys: ClassVar[tuple[str, ...]] = ()
    """The fields that hold the images and the like of a plain prompt."""
    stores_replies: ClassVar[bool] = False
    """Whether an engine keeps the reply under the request's id, for later requests to name."""
    default_output_tokens: ClassVar[int | None] = None

    token_marker: ClassVar[bytes] = b"data:"
    """What the first event with output contains. Some APIs send other events before prefill has ended."""
    cached_tokens_key: ClassVar[bytes] = b'"cached_tokens"'
    computed_tokens_keys: ClassVar[tuple[bytes, ...]] = (b'"created_cache_tokens"',)
    """Counts of prompt tokens that were not cached. The first that a reply has is the one that grows."""
    output_tokens_key: ClassVar[bytes] = b'"completion_tokens"'
    output_event_marker: ClassVar[bytes] = b'"delta":'
    """Occurs once in each event that has output. Where an engine gives no count, these are counted."""
    empty_first_events: ClassVar[int] = 0
    """How many events have that marker before any has output."""
    counts_each_sequence: ClassVar[bool] = False
    """Whether a reply of several sequences has usage for each, and none for the whole."""
    streams_usage_on_request: ClassVar[bool] = False
    """Whether a stream has usage only with `stream_options.include_usage`, and then in an event of its own."""
    has_early_usage: ClassVar[bool] = False
    """Whether a stream may give its cached count at its start, and not at its end."""
    call_hint: ClassVar[bytes] = b""
    """What an event must contain to be worth parsing for `begins_call`; empty if replies have no tool calls."""
    names_events: ClassVar[bool] = False
    """Whether each event has an `event:` line with its type. A stream of unnamed events ends with [DONE]."""

    # Requests

    def recognizes(self, body: Body) -> bool:
        """Whether a body that came with no path is written for this API."""
        return self.text_key in body or self.ids_key in body

    def as_chat(self, body: Json, dialect: Dialect, traits: TemplateTraits) -> Json:
        """For an API that `is_chat`: the chat completion that the engine makes of the body. Raises RenderError."""
        return body

    def sampling(self, body: Body) -> Body:
        """The body with its sampling settings at the top level, under the names that /v1/completions gives them."""
        return body

    def max_output_tokens(self, body: Body) -> int | None:
        settings = self.sampling(body)
        for key in _MAX_TOKENS_KEYS:
            if (tokens := int_field(settings, key)) is not None:
                return max(tokens, 0)
        return self.default_output_tokens if settings.keys().isdisjoint(_MAX_TOKENS_KEYS) else None

    def batch_size(self, body: Body) -> int | None:
        """How many prompts the body lists, or None for a single one."""
        return None

    def sequences(self, body: Body) -> int:
        """How many requests it counts as against a team's limits: one for each sample of each prompt."""
        return (self.batch_size(body) or 1) * max(int_field(self.sampling(body), "n") or 1, 1)

    def samples_several(self, body: Body) -> bool:
        """Whether the engine runs more than one sequence for a prompt."""
        return asks_for_several(body)

    def has_several_choices(self, body: Body) -> bool:
        return (self.batch_size(body) or 1) > 1 or self.samples_several(body)

    def scores_prompt(self, body: Body) -> bool:
        """Whether it asks for the log probabilities of prompt tokens, which only the rank that computes them has."""
        return False

    def cache_limit(self, body: Body) -> int | None:
        """How many of the prompt's ids the engine looks for in its cache, if not all. A miss beyond them is none."""
        return 0 if self.scores_prompt(body) else None

    def can_split(self, body: Body) -> bool:
        """Whether one instance can prefill it for another to decode. A hand-off moves one sequence, and only its KV."""
        return not (self.samples_several(body) or self.scores_prompt(body))

    def stored_response_id(self, body: Body) -> str | None:
        """The earlier reply that the request builds on, which only one instance has."""
        return None

    def unique_ids(self, body: Body) -> Edits:
        """The client's own id for the request, with a new random ending.

        SGLang refuses an id that is in flight, and when a client leaves it aborts every request whose id starts with
        that client's. The client's part stays in front, so that it still finds the request in the engine's log.
        """
        given = body.get(self.id_key)
        if isinstance(given, list):
            return {self.id_key: [_unique(one) if isinstance(one, str) else one for one in given]}
        return {self.id_key: _unique(given)} if isinstance(given, str) else {}

    def prefill_edits(self, body: Body, must_end_by_length: bool) -> Edits:
        """Makes it a request for one token, not streamed. With `must_end_by_length`, that token may not be a stop."""
        edits: Edits = {"stream": False, "stream_options": REMOVE, "max_tokens": 1}
        if "max_completion_tokens" in body:
            edits["max_completion_tokens"] = 1
        if must_end_by_length or body.get("min_tokens"):
            edits["min_tokens"] = 1
        return edits

    def stream_usage_edits(self, body: Body) -> Edits:
        """Makes a streamed request end with its usage; empty if it will anyway."""
        options = body.get("stream_options") or {}
        if not self.streams_usage_on_request or not isinstance(options, dict) or is_true(options.get("include_usage")):
            return {}
        return {"stream_options": options | {"include_usage": True}}

    def shared_id_edits(self, body: Body, request_id: str) -> Edits:
        """Gives both legs of a hand-off one id, where the engine does not take it from X-Request-Id."""
        return {}

    # Replies

    def cached_tokens(self, reply: bytes) -> int | None:
        """From a whole reply, or from the first and last events of a stream."""
        return _last_number(reply, self.cached_tokens_key)

    def output_tokens(self, reply: bytes) -> int | None:
        return _last_number(reply, self.output_tokens_key)

    def count_as_computed(self, reply: bytes, tokens: int) -> bytes:
        """Moves that many tokens of a whole reply's or one event's usage from cached to computed."""
        reply = add_to_last_number(reply, self.cached_tokens_key, -tokens)
        key = next((key for key in self.computed_tokens_keys if _last_number(reply, key) is not None), None)
        return reply if key is None else add_to_last_number(reply, key, tokens)

    def response_id(self, reply_start: bytes) -> str | None:
        """The id under which the engine stores the reply, if it does."""
        return None

    def begins_call(self, event: Body) -> bool:
        """Whether a tool call may begin with this event."""
        return False

    def ends_stream(self, events: bytes) -> bool:
        return _done(events) is not None

    def has_finished(self, last_events: bytes) -> bool:
        return self.ends_stream(last_events) or _finish_reason(last_events) is not None

    def is_recomputed(self, reply: bytes) -> bool:
        """Whether a reply or an event says that the engine gave the request back, to be run again."""
        return False

    def is_aborted(self, reply: bytes) -> bool:
        """Whether a reply or an event has the finish reason of a request that the engine gave up."""
        return False

    def abort_hint(self, body: Body) -> bytes | None:
        """What an event must contain to be worth parsing for `closes_as_aborted`; None if none ever is."""
        return None

    def closes_as_aborted(self, document: Body) -> bool:
        """Like `is_aborted`, for a parsed reply or closing event of an API that has no finish reasons."""
        return False

    # Errors

    def error_status(self, event: Body) -> int | None:
        """The HTTP status that an engine's error event stands for, or None for any other event."""
        return error_events.status(event)

    def may_have_failed(self, whole_reply: bytes) -> bool:
        """Whether a reply with HTTP's 200 is worth parsing for `error_status`."""
        return False

    def error_body(self, kind: str, code: str, message: str) -> dict[str, Any]:
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def error_event(self, kind: str, code: str, message: str) -> dict[str, Any]:
        """For a stream that has already begun."""
        return self.error_body(kind, code, message)


def asks_for_several(settings: Body) -> bool:
    return (
        settings.get("n") not in (None, 1)
        or settings.get("best_of") not in (None, 1)
        or settings.get("beam_width") not in (None, 1)
        or bool(settings.get("use_beam_search"))
    )


def _unique(name: str) -> str:
    return f"{name}-{secrets.token_hex(8)}"


def add_to_last_number(reply: bytes, key: bytes, amount: int) -> bytes:
    """Of a list of numbers, the first is changed."""
    if (found := _find_last_number(reply, key)) is None:
        return reply
    return b"%b%d%b" % (reply[: found.start(1)], max(int(found[1]) + amount, 0), reply[found.end(1) :])


def _last_number(reply: bytes, key: bytes) -> int | None:
    found = _find_last_number(reply, key)
    return int(found[1]) if found else None


def _find_last_number(reply: bytes, key: bytes) -> re.Match[bytes] | None:
    position = reply.rfind(key)
    return _number(reply, position + len(key)) if position >= 0 else None
