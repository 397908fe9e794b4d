"""Clients that send what is cheap for them and dear for a front end, and an engine that swallows what gets through."""

import contextlib
import json
import random
import socket
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from bench import peers
from bench.overhead import rig
from bench.overhead.traffic import random_prompt

MIB = 1 << 20
MODEL = "hostile"
CHAT = b"/v1/chat/completions"
CHUNKED = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n"
PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Client:
    """One kind of hostile client."""

    make: Callable[[int], bytes]
    """Its request, in about so many bytes."""
    size_bytes: int
    connections: int = 1
    stays_seconds: float | None = None
    """It leaves after this long, without reading; if None, it waits for the start of its reply."""
    at_once: bool = False
    """Whether its connections hold back their last bytes, so that all their requests end together."""

    def send(self, url: str, request: bytes) -> set[str]:
        """Blocks. Returns the statuses that it got."""
        address = urlsplit(url)

        def connect() -> socket.socket:
            return socket.create_connection((address.hostname, address.port), PATIENCE_SECONDS)

        ready, last = threading.Barrier(self.connections), len(request) - self.at_once

        def call(_: int) -> str:
            with connect() as connection:
                try:
                    with contextlib.suppress(ConnectionError):
                        connection.sendall(memoryview(request)[:last])
                        if self.at_once:
                            ready.wait(PATIENCE_SECONDS)
                            connection.sendall(request[last:])
                    return connection.recv(12, socket.MSG_WAITALL)[9:].decode() or "closed"
                except (OSError, threading.BrokenBarrierError) as error:
                    return type(error).__name__

        if self.stays_seconds is None:
            with ThreadPoolExecutor(self.connections) as threads:
                return set(threads.map(call, range(self.connections)))
        with contextlib.ExitStack() as stack:
            for _ in range(self.connections):
                stack.enter_context(connect()).sendall(request)
            time.sleep(self.stays_seconds)
        return {"left"}


def _post(members: bytes, path: bytes = b"/v1/completions") -> bytes:
    body = b'{"model":"%b",%b}' % (MODEL.encode(), members)
    return b"POST %b HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%b" % (path, len(body), body)


def _list_of(
    entry: bytes, before: bytes = b'"prompt":"hi","x"', path: bytes = b"/v1/completions"
) -> Callable[[int], bytes]:
    return lambda size: _post(b"%b:[%b%b]" % (before, (entry + b",") * (size // (len(entry) + 1)), entry), path)


def _words(size: int) -> bytes:
    text = random_prompt(random.Random(), min(size, MIB) // 4).encode()
    return (text * (size // len(text) + 1))[:size]


def _prompt(size: int) -> bytes:
    return _post(b'"prompt":"%b"' % _words(size))


def _chunks(size: int) -> bytes:
    return CHUNKED + b"1\r\n \r\n" * (size // 6) + b"0\r\n\r\n"


def _messages(size: int) -> bytes:
    return _list_of(b'{"role":"user","content":"%b"}' % _words(size // 64), b'"messages"', CHAT)(size - size // 64)


def _chat(*messages: bytes, tools: bytes = b"[]") -> bytes:
    return _post(b'"tools":%b,"messages":[%b]' % (tools, b",".join(messages)), CHAT)


def _user(text: bytes) -> bytes:
    return b'{"role":"user","content":"%b"}' % text


def _wide_chat(size: int, messages: int = 1) -> bytes:
    return _chat(*(_user(_words(size // messages) + _EMOJI) for _ in range(messages)))


def _arguments(size: int) -> bytes:
    """In calls of 1 KB each."""
    function = b'{"name":"f","arguments":"{\\"a\\":[%b0]}"}' % (b"[[[[]]]]," * 100)
    return _chat(*[b'{"role":"assistant","tool_calls":[{"id":"a","function":%b}]}' % function] * (size // 1000))


def _tool_of_floats(size: int) -> bytes:
    """Half a surrogate pair sends it to the slower of two encoders."""
    function = b'{"name":"\\ud800","parameters":{"enum":[%b0]}}' % (b"3e300," * (size // 6))
    return _chat(_user(b"hi"), tools=b'[{"type":"function","function":%b}]' % function)


_EMOJI = rb"\ud83c\udf0a"
_NESTED = b"[" * 100 + b"]" * 100
_IMAGE = b'"messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"data:image/png;base64,%b"}}]}]'

CLIENTS = {
    "nested-lists": Client(_list_of(_NESTED), 4 * MIB),
    "nested-lists-huge": Client(_list_of(_NESTED), 50 * MIB),
    "nested-lists-allowed": Client(_list_of(_NESTED + b',"%b"' % (b"x" * 1000)), MIB, connections=50),
    "small-objects": Client(_list_of(b'{"a":0.123456789012345}'), 5 * MIB),
    "short-numbers": Client(_list_of(b"300"), 15 * MIB),
    "slow-floats": Client(_list_of(b"2.47032822920623272088284396434e-324"), 60 * MIB),
    "long-integers": Client(_list_of(b"9" * 4000), 60 * MIB),
    "repeated-keys": Client(lambda size: _post(b'"a":[[[]]],' * (size // 11) + b'"prompt":"hi"'), 4 * MIB),
    "rid-list": Client(_list_of(b'"request-number-1"', b'"prompt":"hi","rid"'), 4 * MIB),
    "tiny-prompts": Client(_list_of(b'"a"', b'"prompt"'), 64_000, connections=10),
    "tiny-messages": Client(_list_of(b'{"role":"user","content":"a"}', b'"messages"', CHAT), 700_000),
    "token-ids": Client(_list_of(b"12345", b'"prompt"'), 6_000_000),
    "token-ids-huge": Client(_list_of(b"12345", b'"prompt"'), 23 * MIB),
    "prompt": Client(_prompt, 9 * MIB),
    "prompt-huge": Client(_prompt, 63 * MIB),
    "prompt-wide": Client(lambda size: _post(b'"prompt":"%b\\ud83c\\udf0a"' % _words(size)), 15 * MIB),
    "prompt-wide-tokenized": Client(lambda size: _post(b'"prompt":"%b%b"' % (_words(size), _EMOJI)), 2_090_000),
    "chat-wide": Client(lambda size: _wide_chat(size, 64), 15 * MIB),
    "chat-wide-tokenized": Client(_wide_chat, 2_090_000),
    "chat-one-emoji": Client(lambda size: _chat(_user(_words(size)), _user(_EMOJI)), 4_190_000),
    "short-messages-tokenized": Client(_list_of(_user(b"ok"), b'"messages"', CHAT), 420_000),
    "escapes": Client(lambda size: _chat(_user(rb"a\n" * (size // 3))), 15 * MIB),
    "digits": Client(lambda size: _post(b'"prompt":"%b"' % (b"1,2 " * (size // 4))), 15 * MIB),
    "dense-arguments": Client(_arguments, 8 * MIB),
    "tool-of-floats": Client(_tool_of_floats, 4 * MIB),
    "huge-setting": Client(_list_of(b"3e300", b'"prompt":"hi","logprob_start_len"'), 4 * MIB),
    "one-word": Client(lambda size: _post(b'"prompt":"%b"' % (b"a" * size)), 4_000_000),
    "one-word-huge": Client(lambda size: _post(b'"prompt":"%b"' % (b"a" * size)), 15 * MIB),
    "messages-huge": Client(_messages, 62 * MIB),
    "image": Client(lambda size: _post(_IMAGE % (b"A" * size), CHAT), 15 * MIB),
    "burst": Client(lambda size: _post(b'"prompt":"\\u017f%b"' % (b"ab" * (size // 2))), 16_000, 100, at_once=True),
    "leaves": Client(_prompt, MIB, connections=5, stays_seconds=0.02),
    "trailer": Client(lambda size: CHUNKED + b"0\r\nendless: " + b"x" * size, 50 * MIB),
    "tiny-chunks": Client(_chunks, 24_000_000),
    "tiny-chunks-allowed": Client(_chunks, 120_000, connections=50),
    "pipelined": Client(lambda size: b"GET /health HTTP/1.1\r\n\r\n" * (size // 24), 64_000, 20, stays_seconds=1),
    "idle": Client(lambda _: b"POST /v1/comp", 13, connections=3000, stays_seconds=1),
}


@contextlib.contextmanager
def swallowing_engine() -> Iterator[peers.Engine]:
    """Serves MODEL. A worker answers discovery, but is spared the hostile bodies, which would stall it too."""
    with rig.engines("--zero-cost", "--served-model-name", MODEL, "--max-model-len", 1 << 25, count=1) as (worker,):

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                self._relay(None)

            def do_POST(self) -> None:
                size_bytes = int(self.headers["content-length"])
                if self.path == "/tokenize":
                    self._relay(self.rfile.read(size_bytes))
                    return
                while size_bytes and (piece := self.rfile.read(min(size_bytes, MIB))):
                    size_bytes -= len(piece)
                self._answer(200, json.dumps({"choices": [{"text": "a", "finish_reason": "stop"}]}).encode())

            def _relay(self, body: bytes | None) -> None:
                request = urllib.request.Request(worker.url + self.path, body, {"content-type": "application/json"})
                try:
                    with urllib.request.urlopen(request) as reply:
                        self._answer(reply.status, reply.read())
                except urllib.error.HTTPError as error:
                    self._answer(error.code, error.read())

            def _answer(self, status: int, body: bytes) -> None:
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(b"HTTP/1.0 %d \r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body))

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

        with Server(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield worker._replace(port=server.server_port)
            finally:
                server.shutdown()
