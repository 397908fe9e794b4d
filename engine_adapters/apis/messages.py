"""POST /v1/messages."""

import re
from typing import Any

from engine_adapters.apis.base import Api
from engine_adapters.apis.fields import Body
from engine_adapters.chat.anthropic import messages_as_chat
from engine_adapters.chat.tools import Json
from engine_adapters.chat.traits import TemplateTraits
from engine_adapters.engines.dialect import Dialect

_last_event = re.compile(rb'"type"\s*:\s*"message_stop"').search


class Messages(Api):
    """Anthropic's Messages API."""

    route = "messages"
    path = "/v1/messages"
    is_chat = True
    token_marker = b'delta"'
    cached_tokens_key = b'"cache_read_input_tokens"'
    computed_tokens_keys = (b'"cache_creation_input_tokens"', b'"input_tokens"')
    output_tokens_key = b'"output_tokens"'
    has_early_usage = True
    call_hint = b'"tool_use"'
    names_events = True

    def recognizes(self, body: Body) -> bool:
        return "messages" in body and "system" in body

    def as_chat(self, body: Json, dialect: Dialect, traits: TemplateTraits) -> Json:
        return messages_as_chat(body, dialect, traits)

    def sampling(self, body: Body) -> Body:
        return {**body, "stop": body["stop_sequences"]} if body.get("stop_sequences") else body

    def begins_call(self, event: Body) -> bool:
        return event.get("type") == "content_block_start"

    def ends_stream(self, events: bytes) -> bool:
        return _last_event(events) is not None or super().ends_stream(events)

    def abort_hint(self, body: Body) -> bytes | None:
        return b'"message_delta"'

    def closes_as_aborted(self, document: Body) -> bool:
        """vLLM gives an aborted message no stop reason. SGLang closes it just as it does on success."""
        match document:
            case {"type": "message"}:
                return document.get("stop_reason") is None
            case {"type": "message_delta", "delta": {"stop_reason": None}}:
                return True
        return False

    def error_body(self, kind: str, code: str, message: str) -> dict[str, Any]:
        return {"type": "error", "error": {"type": kind, "message": message}}
