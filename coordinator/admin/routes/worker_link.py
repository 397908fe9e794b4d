"""The admin port's WebSocket route, which workers dial."""

import contextlib
import logging

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from starlette.exceptions import HTTPException

from coordinator.admin.guard import check_key, check_site
from coordinator.fleet.sources.worker_link.links import WorkerLinks
from coordinator.supervisor.runtime import Runtime
from engine_adapters.npu_worker.link.frames import PATH

log = logging.getLogger(__name__)


def router(runtime: Runtime) -> APIRouter:
    routes = APIRouter()
    links = WorkerLinks(runtime.membership)

    @routes.websocket(PATH)
    async def link(socket: WebSocket) -> None:
        address = socket.client.host if socket.client else "an unknown address"
        try:
            # Browsers let any page open a WebSocket to any address, but they always say which page it is.
            if "origin" in socket.headers:
                raise HTTPException(403, "a web page cannot link as a worker")
            check_site(runtime.config.admin, socket.headers, changes=True)
            check_key(runtime.config.admin, socket.headers)
        except HTTPException as refusal:
            log.warning("refused a link from %s: %s", address, refusal.detail)
            await socket.close()
            return

        async def send(message: bytes) -> None:
            try:
                await socket.send_bytes(message)
            except (WebSocketDisconnect, RuntimeError):
                raise ConnectionError("the connection closed") from None

        async def receive() -> bytes | str:
            message = await socket.receive()
            if message["type"] != "websocket.receive":
                raise ConnectionError("the connection closed")
            return message.get("bytes") or ""

        await socket.accept()
        await links.serve(send, receive, address)
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await socket.close()

    return routes
