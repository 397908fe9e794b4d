"""An engine's reply in each API: `whole()`, or `opening()`, `token()` and `closing()` as lists of SSE events."""

import json


def sse(document, named=False):
    name = f"event: {document['type']}\n" if named else ""
    return f"{name}data: {json.dumps(document, ensure_ascii=False, separators=(',', ':'))}\n\n".encode()


DONE = b"data: [DONE]\n\n"


class Reply:
    id_prefix = ""

    def __init__(self, request_id, body, prompt_tokens, cached_tokens):
        self.id = self.id_prefix + request_id
        self.body = body
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = cached_tokens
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

    def _document(self, kind, *contents, **more):
        ending = {"logprobs": None, "finish_reason": self.finish_reason, "stop_reason": self.stop_reason}
        choices = [{"index": 0, **content, **ending} for content in contents]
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

    def whole(self):
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": len(self.pieces)}
        if self.cached_tokens is not None:
            usage |= {"input_tokens": self.prompt_tokens - self.cached_tokens}
            usage |= {"cache_read_input_tokens": self.cached_tokens, "cache_creation_input_tokens": 0}
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": self.text}] if self.pieces else [],
            "model": self.body.get("model"),
            "stop_reason": {"length": "max_tokens", "stop": "end_turn"}.get(self.finish_reason),
            "usage": usage,
        }

    def opening(self):
        block = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        return [sse({"type": "message_start", "message": self.whole()}, True), sse(block, True)]

    def token(self, text):
        return [sse({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}, True)]

    def closing(self):
        whole = self.whole()
        delta = {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": whole["usage"]}
        events = [{"type": "content_block_stop", "index": 0}, delta, {"type": "message_stop"}]
        return [sse(event, True) for event in events]


class Response(Reply):
    id_prefix = "resp_"
    _sequence = -1

    def _event(self, kind, **fields):
        self._sequence += 1
        return sse({"type": f"response.{kind}", "sequence_number": self._sequence, **fields}, True)

    def _part(self):
        return {"type": "output_text", "text": self.text, "annotations": []}

    def _item(self, *content):
        return {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": content}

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
        return head | {"output": [self._item(self._part())], "status": "completed", "usage": usage}

    def opening(self):
        return [
            self._event("created", response=self.whole()),
            self._event("output_item.added", output_index=0, item=self._item()),
            self._event("content_part.added", output_index=0, content_index=0, item_id="msg_1", part=self._part()),
        ]

    def token(self, text):
        place = {"output_index": 0, "content_index": 0, "item_id": "msg_1"}
        return [self._event("output_text.delta", **place, delta=text, logprobs=[])]

    def closing(self):
        return [self._event("completed", response=self.whole())]


REPLIES = {"completions": Completion, "chat": Chat, "generate": Generate, "messages": Message, "responses": Response}
