"""Requests in each API, and their replies as a client sees them."""

import http.client
import json
import random
from urllib.parse import urlsplit

COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
GENERATE = "/generate"

_WORDS = "time year people way day man thing woman life child world school state family student group country".split()  # noqa: SIM905


def prose(tokens, seed=None):
    """Text of about this many tokens, which shares no block with any other seed's."""
    return " ".join(random.Random(seed).choices(_WORDS, k=tokens))


def request_body(path, model, text, max_tokens=4, stream=False, **more):
    body = {
        COMPLETIONS: {"model": model, "prompt": text, "max_tokens": max_tokens},
        CHAT: {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": max_tokens},
        MESSAGES: {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": max_tokens},
        RESPONSES: {"model": model, "input": text, "max_output_tokens": max_tokens},
        GENERATE: {"text": text, "sampling_params": {"max_new_tokens": max_tokens}},
    }[path]
    if stream:
        body |= {"stream": True} | ({"stream_options": {"include_usage": True}} if path in (COMPLETIONS, CHAT) else {})
    return body | more


class Call:
    """A request on a connection of its own. It is sent at once; nothing is read until asked for."""

    def __init__(self, url, path, body, headers=None, *, method="POST", tls=None):
        address = urlsplit(url).netloc
        self._connection = (
            http.client.HTTPSConnection(address, timeout=60, context=tls)
            if url.startswith("https")
            else http.client.HTTPConnection(address, timeout=60)
        )
        payload = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        self._connection.request(method, path, payload, {"content-type": "application/json"} | (headers or {}))
        self._response = None
        self.raw = bytearray()

    def read(self):
        """The next piece of the body, or nothing at its end."""
        if self._response is None:
            self._response = self._connection.getresponse()
            self.status, self.headers = self._response.status, self._response.headers
        piece = self._response.read1(1 << 20)
        self.raw += piece
        return piece

    def read_until(self, condition):
        while self._response is None or not condition(self):
            assert self.read(), f"the reply ended early: {self.raw[-500:]}"
        return self

    def first_token(self):
        return self.read_until(lambda call: call.text)

    def finish(self):
        """Reads to the end. A connection that is cut before then raises."""
        try:
            while self.read():
                pass
        finally:
            self.leave()
        return self

    def leave(self):
        if self._response:
            self._response.close()
        self._connection.close()

    def __repr__(self):
        return f"<Call {getattr(self, 'status', 'unanswered')} {self.raw[-600:]}>"

    @property
    def documents(self):
        """The JSON body, or that of each whole event."""
        if "event-stream" not in self.headers.get("content-type", ""):
            return [json.loads(self.raw)]
        lines = self.raw.rpartition(b"\n\n")[0].split(b"\n")
        return [json.loads(line[5:]) for line in lines if line.startswith(b"data:") and line != b"data: [DONE]"]

    @property
    def text(self):
        documents = self.documents
        if generated := [document["text"] for document in documents if "meta_info" in document]:
            return generated[-1]
        return "".join(piece or "" for document in documents for piece in _pieces(document))

    @property
    def error(self):
        failed = (d for d in self.documents if d.get("error") or d.get("type") in ("error", "response.failed"))
        return next(failed, None)

    @property
    def usage(self):
        return [document["usage"] for document in self.documents if document.get("usage")][-1]

    @property
    def finish_reasons(self):
        choices = [choice for document in self.documents for choice in document.get("choices", ())]
        return [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]

    @property
    def rank(self):
        return self.headers["x-kv-instance"], int(self.headers["x-kv-dp-rank"])

    @property
    def predicted(self):
        return int(self.headers["x-kv-predicted-cached-tokens"])

    @property
    def reported(self):
        return self.usage["prompt_tokens_details"]["cached_tokens"]

    @property
    def reason(self):
        return self.headers["x-kv-reason"]


def _pieces(document):
    for choice in document.get("choices", ()):
        yield choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content")
    kind = document.get("type") or document.get("object")
    if kind == "content_block_delta":
        yield document["delta"]["text"]
    elif kind == "response.output_text.delta":
        yield document["delta"]
    elif kind in ("message", "response"):
        for item in document.get("output", [document]):
            yield from (part["text"] for part in item["content"])
