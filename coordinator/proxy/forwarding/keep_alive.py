"""Keeps a stream that has nothing to say from looking dead to a load balancer, by writing SSE comments to it."""

from coordinator.proxy.http.exchange import Exchange

COMMENT = b": keep-alive\n\n"
_HEADERS = b"content-type: text/event-stream; charset=utf-8\r\ncache-control: no-cache\r\n"


class KeepAlive:
    """The comments on one client's stream. The first starts the reply, which any engine can then fill."""

    __slots__ = ("_exchange", "_quiet_since", "_told_headers")

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._quiet_since = exchange.received_at
        self._told_headers: bytes | None = None
        """The routing headers that the client has, if a comment started its reply."""

    def sweep(self, now: float, seconds: float) -> None:
        """Must be called before the sweep of the engines' replies, which resets their `moved`."""
        source = self._exchange.source
        if source is not None and source.moved and not self._exchange.is_withholding:
            self._quiet_since = now
        elif now - self._quiet_since >= seconds:
            self._quiet_since = now
            self.write(_HEADERS, COMMENT)

    def write(self, headers: bytes, comments: bytes) -> None:
        """`headers` start the reply, if nothing has yet."""
        exchange = self._exchange
        if exchange.status is None and exchange.can_start:
            self._told_headers = exchange.added_headers
            exchange.start(200, headers, is_event_stream=True)
        if exchange.is_event_stream and not exchange.ended and not exchange.blocked:
            exchange.write(comments)

    def correct_headers(self) -> None:
        """Routing headers that came too late, or that a retry has changed, are written as a comment."""
        headers = self._exchange.added_headers
        if self._told_headers is not None and headers != self._told_headers:
            self._told_headers = headers
            self._exchange.write(b"".join(b": %b\n" % line for line in headers.splitlines()) + b"\n")
