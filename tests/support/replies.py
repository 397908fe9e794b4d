"""An engine's reply in each API: `whole()`, or `opening()`, `token()` and `closing()` as lists of SSE events.

The plain classes are vLLM's. tests/e2e/test_stand_ins.py compares them all with the real engines' recorded replies.
"""

import json


def sse(document, named=False):
    name = f"event: {document['type']}\n" if named else ""
    return f"{name}data: {json.dumps(document, ensure_ascii=False, separators=(',', ':'))}\n\n".encode()


DONE = b"data: [DONE]\n\n"


class Reply:
    id_prefix = ""

    def __init__(self, request_id, body, prompt_tokens, cached_tokens, block_size=16):
        self.id = self.id_prefix + request_id
        self.body = body
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = cached_tokens
        self.block_size = block_size
        self.pieces = []
        self.finish_reason = None
        self.stop_reason = None

    @property
    def text(self):
        return "".join(self.pieces)

    def opening(self):
        return []


class Completion(Reply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def _ending(self):
        return {"finish_reason": self.finish_reason} | ({"stop_reason": self.stop_reason} if self.finish_reason else {})

    def _document(self, kind, *contents, **more):
        choices = [{"index": 0, **content, "logprobs": None, **self._ending()} for content in contents]
        return {"id": self.id, "object": kind, "created": 1, "model": self.body.get("model"), "choices": choices} | more

    def _usage(self):
        return {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + len(self.pieces),
            "completion_tokens": len(self.pieces),
            "prompt_tokens_details": None if self.cached_tokens is None else {"cached_tokens": self.cached_tokens},
        }

    def whole(self):
        return self._document(self.whole_object, {"text": self.text}, usage=self._usage())

    def token(self, text):
        return [sse(self._document(self.chunk_object, {"text": text}))]

    def closing(self):
        wanted = (self.body.get("stream_options") or {}).get("include_usage")
        return [sse(self._document(self.chunk_object, usage=self._usage())), DONE] if wanted else [DONE]


class Chat(Completion):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def whole(self):
        message = {"role": "assistant", "content": self.text}
        return self._document(self.whole_object, {"message": message}, usage=self._usage())

    def opening(self):
        return [sse(self._document(self.chunk_object, {"delta": {"role": "assistant", "content": ""}}))]

    def token(self, text):
        return [sse(self._document(self.chunk_object, {"delta": {"content": text}}))]


class SglangCompletion(Completion):
    id_prefix = ""

    def _ending(self):
        return {"finish_reason": self.finish_reason, "matched_stop": None}


class SglangChat(SglangCompletion, Chat):
    def token(self, text):
        """The finish reason has a chunk of its own."""
        chunk = self._document(self.chunk_object, {"delta": {"content": text}})
        chunk["choices"][0]["finish_reason"] = None
        ending = [sse(self._document(self.chunk_object, {"delta": {}}))] if self.finish_reason else []
        return [sse(chunk), *ending]


class Generate(Reply):
    def whole(self):
        meta = {
            "id": self.id,
            "finish_reason": self.finish_reason and {"type": self.finish_reason},
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": len(self.pieces),
            "cached_tokens": self.cached_tokens or 0,
        }
        return {"text": self.text, "meta_info": meta}

    def token(self, _):
        return [sse(self.whole())]  # Each event repeats the text so far.

    def closing(self):
        return [DONE]


class Message(Reply):
    id_prefix = "chatcmpl-"

    def _prompt_usage(self):
        """Once the reply has ended, in three parts: read from the cache, written to it, and the rest."""
        if self.cached_tokens is None or self.finish_reason is None:
            return {"input_tokens": self.prompt_tokens}
        written = max(0, self.prompt_tokens // self.block_size * self.block_size - self.cached_tokens)
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens - written,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": written,
        }

    def _usage(self):
        return self._prompt_usage() | {"output_tokens": len(self.pieces)}

    _closing_usage = _usage

    def whole(self):
        stop_reason = {"length": "max_tokens", "stop": "end_turn"}.get(self.finish_reason)
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": self.text}] if self.pieces else [],
            "model": self.body.get("model"),
            "usage": self._usage(),
        } | ({"stop_reason": stop_reason} if stop_reason else {})

    def opening(self):
        block = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        return [sse({"type": "message_start", "message": self.whole()}, True), sse(block, True)]

    def token(self, text):
        return [sse({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}, True)]

    def closing(self):
        ending = {"stop_reason": self.whole().get("stop_reason")}
        delta = {"type": "message_delta", "delta": ending, "usage": self._closing_usage()}
        events = [{"type": "content_block_stop", "index": 0}, delta, {"type": "message_stop"}]
        return [sse(event, True) for event in events]


class SglangMessage(Message):
    """A stream tells of the prompt only at its start, and no hit is no field."""

    id_prefix = "msg_"

    def _prompt_usage(self):
        cached = self.cached_tokens or 0
        return {"input_tokens": self.prompt_tokens - cached} | ({"cache_read_input_tokens": cached} if cached else {})

    def _closing_usage(self):
        return {"output_tokens": len(self.pieces)}


class Response(Reply):
    id_prefix = "resp_"
    event_at_limit = "completed"
    _sequence = -1

    def _event(self, kind, **fields):
        self._sequence += 1
        return sse({"type": f"response.{kind}", "sequence_number": self._sequence, **fields}, True)

    def _part(self):
        return {"type": "output_text", "text": self.text, "annotations": []}

    def _item(self, *content):
        status = "completed" if content else "in_progress"
        return {"id": "msg_1", "type": "message", "role": "assistant", "status": status, "content": content}

    def whole(self):
        head = {"id": self.id, "created_at": 1, "model": self.body.get("model"), "object": "response"}
        if self.finish_reason is None:
            return head | {"output": [], "status": "in_progress", "usage": None}
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens or 0},
            "output_tokens": len(self.pieces),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": self.prompt_tokens + len(self.pieces),
        }
        ending = {"status": "completed", "incomplete_details": None}
        if self.finish_reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return head | {"output": [self._item(self._part())], "usage": usage} | ending

    def opening(self):
        return [
            self._event("created", response=self.whole()),
            self._event("in_progress", response=self.whole()),
            self._event("output_item.added", output_index=0, item=self._item()),
            self._event("content_part.added", output_index=0, content_index=0, item_id="msg_1", part=self._part()),
        ]

    def token(self, text):
        place = {"output_index": 0, "content_index": 0, "item_id": "msg_1"}
        return [self._event("output_text.delta", **place, delta=text, logprobs=[])]

    def closing(self):
        place = {"output_index": 0, "content_index": 0, "item_id": "msg_1"}
        return [
            self._event("output_text.done", **place, text=self.text, logprobs=[]),
            self._event("content_part.done", **place, part=self._part()),
            self._event("output_item.done", output_index=0, item=self._item(self._part())),
            self._event(self.event_at_limit if self.finish_reason == "length" else "completed", response=self.whole()),
        ]


class SglangResponse(Response):
    event_at_limit = "incomplete"


REPLIES = {
    "vllm": {"completions": Completion, "chat": Chat, "messages": Message, "responses": Response},
    "sglang": {
        "completions": SglangCompletion,
        "chat": SglangChat,
        "messages": SglangMessage,
        "responses": SglangResponse,
        "generate": Generate,
    },
}
