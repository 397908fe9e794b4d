"""Engines' replies as bytes."""

import json

from coordinator.proxy.http import sse

STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
STREAMED = {"prompt": "Hello", "max_tokens": 8, "stream": True}


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def completion(text, finish_reason=None):
    return {"id": "c", "choices": [{"index": 0, "text": text, "finish_reason": finish_reason}]}


def token(text, finish_reason=None):
    return chunk(sse.data_event(completion(text, finish_reason)))


def stream(text):
    return [STREAM_HEAD, token(text, "stop"), chunk(sse.DONE), END]


def whole(document, status=200, headers=b""):
    body = json.dumps(document).encode()
    head = b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\n%b" % (status, headers)
    return [b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)]


def events_of(reply):
    """Raises if any event is not whole."""
    events = (event for event in sse.each_event(reply.content) if not sse.only_comments(event))
    return [json.loads(event[5:]) for event in events if event.strip() != b"data: [DONE]"]


def text_of(reply):
    return "".join(choice["text"] for event in events_of(reply) for choice in event["choices"])
