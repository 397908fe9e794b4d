"""A proxy in front of an engine that breaks a stream off where the request's own header says."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp
from aiohttp import web

from coordinator.config.schema import LOOPBACK
from coordinator.demo.launch import free_ports, local_url

CUT_HEADER = "x-cut-after"
"""For each attempt in turn, how many events it may send, as in "5,2". Later attempts are left alone."""
EVENT_SECONDS = 0.002
"""Between events, so that they mostly arrive one by one, as an engine's do."""

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


@contextlib.asynccontextmanager
async def serving(handler: Handler) -> AsyncIterator[str]:
    """Yields the URL."""
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True, access_log=None), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, LOOPBACK, port := free_ports()).start()
        yield local_url(port)
    finally:
        await runner.cleanup()


def cutter(session: aiohttp.ClientSession, engine_url: str) -> Handler:
    async def forward(request: web.BaseRequest) -> web.StreamResponse:
        body, headers = await request.content.read(), {"content-type": "application/json"}
        async with session.request(request.method, engine_url + request.raw_path, data=body, headers=headers) as reply:
            if reply.content_type != "text/event-stream":
                return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)
            stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await stream.prepare(request)
            left = _allowed_events(request)
            with contextlib.suppress(ConnectionError):
                while left != 0 and (event := await reply.content.readuntil(b"\n\n")):
                    await stream.write(event)
                    await asyncio.sleep(EVENT_SECONDS)
                    left -= 1
            if left == 0 and request.transport is not None:
                request.transport.close()
            return stream

    return forward


def _allowed_events(request: web.BaseRequest) -> int:
    """Negative for no limit. The coordinator ends a request's id with the number of each attempt after the first."""
    cuts = request.headers.get(CUT_HEADER, "").split(",")
    attempt = int(request.headers.get("x-request-id", "").partition("-")[2] or 1)
    return int(cuts[attempt - 1] or -1) if attempt <= len(cuts) else -1
