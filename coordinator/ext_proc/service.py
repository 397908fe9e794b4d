"""Takes each ext_proc call from the request's headers to the end of its reply."""

import asyncio
import io
import logging
import time
from collections.abc import AsyncIterator

import grpc
from google.protobuf.message import DecodeError

from coordinator.ext_proc import messages
from coordinator.ext_proc.exchange import GatewayExchange
from coordinator.ext_proc.header_changes import HeaderChanges
from coordinator.ext_proc.messages import ProtocolError
from coordinator.ext_proc.stream import GatewayStream
from coordinator.proxy.app import App
from coordinator.proxy.errors import ApiError
from coordinator.proxy.http.server import UPLOAD_BYTES_PER_SECOND, HttpServer

log = logging.getLogger(__name__)

COMPLAINT_SECONDS = 60.0
"""A gateway that is set up wrongly is so for every request, and is logged once in this long."""


class ExternalProcessor:
    """Reads a gateway's requests within the inference port's limits, and has the same app answer them."""

    def __init__(self, app: App, http: HttpServer) -> None:
        self.calls: dict[GatewayStream, GatewayExchange | None] = {}
        """The open calls, each with its request once that is whole."""
        self._app = app
        self._http = http
        self._quiet_until = 0.0

    async def process(self, _: AsyncIterator[bytes], context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        stream = GatewayStream(context)
        self.calls[stream] = None
        reading = asyncio.create_task(self._read(stream))
        try:
            await stream.send_until_closed()
        finally:
            reading.cancel()
            if (exchange := self.calls.pop(stream)) is not None:
                exchange.abandon()

    async def _read(self, stream: GatewayStream) -> None:
        try:
            if (exchange := await self._read_request(stream)) is not None:
                self._start(stream, exchange)
                while (message := await stream.receive()) is not None:
                    exchange.receive(message)
                exchange.no_more_messages()
        except (ProtocolError, DecodeError) as error:
            self._complain(stream, str(error))
        except Exception:
            log.exception("a gateway's call failed")
            stream.close("the picker failed; its log has the details")

    async def _read_request(self, stream: GatewayStream) -> GatewayExchange | None:
        """None if it has been refused or given up, and the stream is closed."""
        exchange, seconds = None, self._http.limits.upload_timeout_seconds
        try:
            async with asyncio.timeout(seconds) as timeout:
                if (head := await stream.receive()) is not None:
                    if head.phase != "request_headers":
                        raise ProtocolError("the gateway's ext_proc filter must have request_header_mode: SEND")
                    exchange = GatewayExchange(stream, head)
                    self._http.check_head(sum(len(name) + len(value) + 4 for name, value in head.headers))
                    self._app.screen(exchange)
                    if head.is_last or await self._read_body(stream, exchange, timeout):
                        return exchange
        except TimeoutError:
            self._refuse(
                exchange, ApiError(408, "upload_timeout", f"the request did not arrive within {seconds:g} seconds")
            )
        except ApiError as error:
            self._refuse(exchange, error)
        stream.close(None if exchange is not None and exchange.ended else "the request did not arrive whole")
        return None

    async def _read_body(self, stream: GatewayStream, exchange: GatewayExchange, timeout: asyncio.Timeout) -> bool:
        """Returns whether all of it came. If so, it counts among the held bytes until the request ends."""
        body = io.BytesIO()
        try:
            while (part := await stream.receive()) is not None and part.phase in ("request_body", "request_trailers"):
                body.write(part.body)
                self._http.hold(len(part.body), body.tell())
                if part.subset is not None:
                    exchange.subset = part.subset
                if part.is_last:
                    exchange.body, exchange.received_at = body.getvalue(), time.monotonic()
                    exchange.has_trailers = part.phase == "request_trailers"
                    return True
                if not timeout.expired():
                    timeout.reschedule((timeout.when() or 0.0) + len(part.body) / UPLOAD_BYTES_PER_SECOND)
            return False
        finally:
            self._http.held_bytes -= body.tell() - len(exchange.body)

    def _refuse(self, exchange: GatewayExchange | None, error: ApiError) -> None:
        if exchange is not None:
            exchange.fail(error)
            self._app.refused(exchange, error)

    def _start(self, stream: GatewayStream, exchange: GatewayExchange) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            exchange.detach()
            self._http.held_bytes -= len(exchange.body)
            if not task.cancelled() and (error := task.exception()) is not None:
                log.error("a request's handler failed", exc_info=error)
            stream.close(None if exchange.ended else "the request was not answered")

        self.calls[stream] = exchange
        exchange.task = asyncio.create_task(self._app.handle(exchange))
        exchange.task.add_done_callback(finished)

    def _complain(self, stream: GatewayStream, problem: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + COMPLAINT_SECONDS
            log.error("cannot pick an endpoint: %s", problem)
        error = ApiError(500, "gateway_misconfigured", problem)
        if (exchange := self.calls.get(stream)) is not None:
            exchange.interrupt(error)
        else:
            stream.send(messages.own_reply(error.status, HeaderChanges.between([], error.headers()), error.body("")))
            stream.close()
