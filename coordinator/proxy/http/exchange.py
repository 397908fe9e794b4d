"""One client request, and what every front must be able to do to answer it."""

import asyncio
import re
import secrets
import time
from abc import ABC, abstractmethod
from typing import Protocol

from coordinator.config.schema import ClientKey
from coordinator.proxy.errors import ApiError

_MAX_REQUEST_ID_BYTES = 128
_origin_of_target = re.compile(rb"^https?://[^/]*", re.IGNORECASE)

CORS_LINES = re.compile(rb"^access-control-.*\n", re.MULTILINE)


class Pausable(Protocol):
    """A source of bytes that can be held back."""

    moved: bool
    """Whether it has given any output lately."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class Exchange(ABC):
    """One client's request, and the means to answer it: on its own connection, or through a gateway."""

    can_start = True
    """Whether a reply of unknown length could begin now."""

    def __init__(self, method: bytes, target: bytes, headers: list[tuple[bytes, bytes]]) -> None:
        self.method = method
        self.target = target
        self.path = target.partition(b"?")[0].decode("latin-1")
        self.headers = headers
        """With lower-case names."""
        self.header = dict(self.headers).get
        self.body = b""
        self.key: ClientKey | None = None
        self.received_at = time.monotonic()
        self.request_id = _request_id(self.header(b"x-request-id", b""))
        self.added_headers = b""
        """Header lines for whatever reply is given."""
        self.cors_headers = b""
        """These too; they replace an engine's."""
        self.status: int | None = None
        """Set once the reply has begun."""
        self.ended = False
        """Set once all of it has been written."""
        self.is_event_stream = False
        self.source: Pausable | None = None
        """What to hold back while the client is not reading."""
        self.blocked = False
        self.is_withholding = False
        """Whether the source's latest output was kept from the client."""
        self.task: asyncio.Task[None] | None = None
        self.interruption: ApiError | None = None

    def normalize_target(self) -> None:
        """Takes a whole URL, as sent to a proxy, and the slashes that joining a base URL to a path leaves over."""
        path, mark, query = self.target.partition(b"?")
        if path != b"*":
            path = b"/" + b"/".join(filter(None, _origin_of_target.sub(b"", path).split(b"/")))
            self.target, self.path = path + mark + query, path.decode("latin-1")

    def announces_body(self) -> bool:
        return self.header(b"content-length", b"0") != b"0" or self.header(b"transfer-encoding") is not None

    @abstractmethod
    def respond(self, status: int, headers: bytes, body: bytes) -> None:
        """Gives a whole reply. Here and below, `headers` are lines that each end with CRLF."""

    @abstractmethod
    def start(self, status: int, headers: bytes, is_event_stream: bool) -> None:
        """Begins a reply of unknown length."""

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    def end(self, last: bytes = b"") -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Breaks off a reply that has begun, so that the client cannot take it for whole."""

    @abstractmethod
    def gather(self) -> None:
        """Until `flush`, what is written is kept, to go out in one system call. Nothing may be awaited in between."""

    @abstractmethod
    def flush(self) -> None: ...

    def chunk_transport(self) -> asyncio.Transport | None:
        """For one who has whole HTTP/1.1 chunks to write; None if the client takes none."""
        return None

    def fail(self, error: ApiError) -> None:
        """Tells the client in the best way that is still possible."""
        if self.status is None:
            self.respond(error.status, error.headers(), error.body(self.path))
        elif self.is_event_stream:
            self.end(error.last_events(self.path))
        else:
            self.abort()

    def interrupt(self, error: ApiError) -> None:
        """Stops the work on this request from outside, and gives the client `error`."""
        self.interruption = error
        self.abandon()

    def abandon(self) -> None:
        """A request that has had its whole reply is left to finish its logging."""
        if self.task is not None and not self.ended:
            self.task.cancel()

    def set_blocked(self, blocked: bool) -> None:
        self.blocked = blocked
        if self.source is not None:
            (self.source.pause if blocked else self.source.resume)()

    def _reply_headers(self, headers: bytes) -> bytes:
        """With the lines that every reply to this request gets."""
        if self.cors_headers:
            headers = CORS_LINES.sub(b"", headers) + self.cors_headers
        request_id = self.request_id.encode()
        if self.path.startswith("/v1/messages"):
            # Anthropic's clients show this one in their errors.
            headers += b"request-id: %b\r\n" % request_id
        return b"%b%bx-request-id: %b\r\n" % (headers, self.added_headers, request_id)


def _request_id(given: bytes) -> str:
    if 0 < len(given) <= _MAX_REQUEST_ID_BYTES and given.isascii() and (text := given.decode()).isprintable():
        return text
    return secrets.token_hex(16)
