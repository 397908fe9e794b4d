"""POST /v1/responses."""

import json
import re
from typing import Any

from engine_adapters.apis import error_events
from engine_adapters.apis.base import Api, add_to_last_number
from engine_adapters.apis.fields import REMOVE, Body, Edits, text_field
from engine_adapters.chat.responses import responses_as_chat
from engine_adapters.chat.tools import Json
from engine_adapters.chat.traits import TemplateTraits
from engine_adapters.engines.dialect import Dialect

_response_id = re.compile(rb'"id"\s*:\s*("(?:[^"\\]|\\.){1,1024}+")?').search
_last_event = re.compile(rb'"type"\s*:\s*"response\.(?:completed|incomplete|failed)"').search


class Responses(Api):
    """OpenAI's Responses API, whose replies an engine may store for later requests to build on."""

    route = "responses"
    path = "/v1/responses"
    is_chat = True
    id_key = "request_id"
    stores_replies = True
    token_marker = b'delta"'
    computed_tokens_keys = (b'"cache_write_tokens"',)
    output_tokens_key = b'"output_tokens"'
    call_hint = b'_call"'
    names_events = True

    def recognizes(self, body: Body) -> bool:
        return "input" in body

    def as_chat(self, body: Json, dialect: Dialect, traits: TemplateTraits) -> Json:
        return responses_as_chat(body, dialect, traits)

    def stored_response_id(self, body: Body) -> str | None:
        return text_field(body, "previous_response_id")

    def prefill_edits(self, body: Body, must_end_by_length: bool) -> Edits:
        return {"stream": False, "stream_options": REMOVE, "max_output_tokens": 1, "store": False, "background": REMOVE}

    def shared_id_edits(self, body: Body, request_id: str) -> Edits:
        """vLLM names the request after the body's id, plus "_0"."""
        return {self.id_key: f"{text_field(body, self.id_key) or 'resp'}_{request_id}"}

    def count_as_computed(self, reply: bytes, tokens: int) -> bytes:
        return add_to_last_number(super().count_as_computed(reply, tokens), b'"cached_tokens_per_turn"', -tokens)

    def response_id(self, reply_start: bytes) -> str | None:
        found = _response_id(reply_start)
        try:
            return text_field({"id": json.loads(found[1])}, "id") if found and found[1] else None
        except ValueError:
            return None

    def begins_call(self, event: Body) -> bool:
        match event:
            case {"item": {"type": "function_call" | "custom_tool_call" | "tool_search_call"}}:
                return True
        return False

    def ends_stream(self, events: bytes) -> bool:
        return _last_event(events) is not None or super().ends_stream(events)

    def abort_hint(self, body: Body) -> bytes | None:
        # A background response can be cancelled by its own client.
        return None if body.get("background") else b'"cancelled"'

    def closes_as_aborted(self, document: Body) -> bool:
        """vLLM calls an aborted response of gpt-oss cancelled, and closes its other ones just as it does on success."""
        match document:
            case {"object": "response", "status": "cancelled"} | {"response": {"status": "cancelled"}}:
                return True
        return False

    def error_status(self, event: Body) -> int | None:
        """SGLang reports an error or an abort as a response that has failed, with HTTP's 200."""
        match event.get("response", event):
            case {"status": "failed"} as response:
                return error_events.status(response) or 500
        return super().error_status(event)

    def may_have_failed(self, whole_reply: bytes) -> bool:
        return b'"failed"' in whole_reply

    def error_event(self, kind: str, code: str, message: str) -> dict[str, Any]:
        # The API's own error event is flat, but its clients raise only for one with an "error" key.
        body = self.error_body(kind, code, message)
        return {**body["error"], "type": "error", **body}
