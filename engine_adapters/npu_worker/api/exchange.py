"""One HTTP request and its reply."""

import asyncio
import codecs
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

import msgspec

from engine_adapters.npu_worker.request import InvalidRequest, WorkerError

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Json = dict[str, Any]

MAX_BODY_BYTES = 128 << 20
UPLOAD_SECONDS = 60.0
_ERROR_TYPES = {404: "NotFoundError", 409: "ConflictError", 429: "RateLimitError", 503: "ServiceUnavailableError"}


class ClientGone(Exception):
    """The client disconnected before its reply was complete."""


class BodyTooSlow(WorkerError):
    """The request's body did not arrive in time."""

    status = 408


class BodyTooLarge(WorkerError):
    """The request's body is over the size limit."""

    status = 413


def error_body(status: int, message: str) -> Json:
    kind = _ERROR_TYPES.get(status, "BadRequestError" if status < 500 else "InternalServerError")
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


class Exchange:
    """Reads one ASGI request and writes its reply, whole or as a stream."""

    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.receive = receive
        self.body_bytes = 0
        self.streaming = False
        self._send = send

    def header(self, name: bytes) -> str | None:
        return next((value.decode("latin-1") for key, value in self.scope["headers"] if key == name), None)

    async def read_json(self) -> Json:
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                body = await self._read_body()
        except TimeoutError:
            raise BodyTooSlow(f"the body did not arrive in {UPLOAD_SECONDS:g} s") from None
        try:
            return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=Json)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InvalidRequest(f"the body is not a JSON object: {error}") from None

    async def reply(self, body: bytes, content_type: bytes, status: int = 200) -> None:
        headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
        if status == 429:
            headers.append((b"retry-after", b"1"))
        elif status == 408:
            headers.append((b"connection", b"close"))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def reply_json(self, value: object, status: int = 200) -> None:
        await self.reply(msgspec.json.encode(value), b"application/json", status)

    async def reply_error(self, status: int, message: str) -> None:
        if self.streaming:
            await self.send_events([error_body(status, message)], last=True)
        else:
            await self.reply_json(error_body(status, message), status)

    async def start_stream(self) -> None:
        self.streaming = True
        headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    def send_events(self, events: list[Json], last: bool) -> Awaitable[None]:
        body = b"".join([b"data: %b\n\n" % msgspec.json.encode(event) for event in events])
        if last:
            body += b"data: [DONE]\n\n"
        return self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _read_body(self) -> bytes:
        parts = []
        while (message := await self.receive())["type"] != "http.disconnect":
            parts.append(message.get("body", b""))
            self.body_bytes += len(parts[-1])
            if self.body_bytes > MAX_BODY_BYTES:
                raise BodyTooLarge(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
            if not message.get("more_body"):
                return b"".join(parts)
        raise ClientGone
