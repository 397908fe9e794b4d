"""Runs the worker's process: its engine, its event sockets, and its HTTP port or its link to a coordinator."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import tempfile
from argparse import Namespace
from typing import TYPE_CHECKING

from engine_adapters.asgi_server import AsgiServer
from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.npu_worker.api.app import ApiSettings, WorkerApp
from engine_adapters.npu_worker.api.server import worker_server
from engine_adapters.npu_worker.assembly import build_dispatcher, load_renderer
from engine_adapters.npu_worker.publisher import EventPublisher
from engine_adapters.npu_worker.request import SetupError
from engine_adapters.npu_worker.settings import Settings

if TYPE_CHECKING:
    from engine_adapters.npu_worker.link import Link

DEFAULT_PORT = 8000
_MAX_FOLDER_BYTES = 96
"""The whole path of a Unix socket has at most 107."""

log = logging.getLogger(__name__)


async def serve(settings: Settings, flags: Namespace) -> None:
    renderer = load_renderer(settings)
    stopping = asyncio.Event()
    async with contextlib.AsyncExitStack() as stack:
        instances = [_Instance(settings, flags, renderer, index) for index in range(flags.instances)]
        for instance in instances:
            await instance.start(stack)
        gc.freeze()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        endings = [stopping, *(instance.dispatcher.failed for instance in instances)]
        waits = [asyncio.create_task(event.wait()) for event in endings]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        failure = next((each.dispatcher.unavailable for each in instances if each.dispatcher.failed.is_set()), None)
        await asyncio.gather(*(instance.drain() for instance in instances))
    if failure is not None:
        raise SystemExit(f"npu-worker: {failure}")


class _Instance:
    def __init__(self, settings: Settings, flags: Namespace, renderer: ChatRenderer, index: int) -> None:
        self.dispatcher = build_dispatcher(settings, renderer)
        self._flags = flags
        self._index = index
        self._http: tuple[AsgiServer, asyncio.Task[None]] | None = None
        self._link = contextlib.AsyncExitStack()

    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        flags, dispatcher = self._flags, self.dispatcher
        listens = flags.port is not None or not flags.coordinator
        # Ports and the link's flags are checked before the model is loaded, which may take minutes.
        listener = stack.enter_context(self._bind()) if listens else None
        folder = _socket_folder(stack) if flags.coordinator else None
        publishers = []
        if not flags.no_kv_events and dispatcher.settings.backend != "mindie":
            for rank in range(dispatcher.settings.dp_size):
                publishers.append(self._publisher(rank, None if listens else folder))
                stack.callback(publishers[-1].close)
            dispatcher.on_events = lambda rank, events: publishers[rank].publish(events)
        api = ApiSettings(flags.served_model_name or [flags.model], flags.api_key, flags.callback_network)
        app = WorkerApp(dispatcher, publishers, api)
        link = None if folder is None else self._new_link(app, publishers, folder)
        stack.push_async_callback(dispatcher.close)
        await dispatcher.start()
        if listener is not None:
            self._listen(app, listener)
        if link is not None:
            self._link.callback(asyncio.create_task(link.run()).cancel)
            self._link.push_async_callback(link.drain, flags.drain_seconds)

    async def drain(self) -> None:
        """Takes no new requests, and gives the open ones a while to finish."""
        if self._http is not None:
            self._http[0].stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._flags.drain_seconds):
                await self._link.aclose()
                while self.dispatcher.in_progress:
                    await asyncio.sleep(0.05)
        self.dispatcher.stop_all()
        if self._http is not None:
            await self._http[1]

    def _bind(self) -> socket.socket:
        host = self._flags.host.strip("[]")
        port = DEFAULT_PORT if self._flags.port is None else self._flags.port
        port = port and port + self._index
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
        except (OSError, OverflowError) as error:
            listener.close()
            raise SetupError(f"cannot listen on {host} port {port}: {error}") from error
        return listener

    def _publisher(self, rank: int, folder: str | None) -> EventPublisher:
        flags = self._flags
        offset = self._index * flags.dp_size + rank

        def endpoint(base: int, name: str) -> str:
            if folder is not None:
                return f"ipc://{folder}/{name}-{rank}"
            host = flags.host.strip("[]")
            host = f"[{host}]" if ":" in host else socket.gethostbyname(host or "0.0.0.0")
            return f"tcp://{host}:{base + offset if base else '*'}"

        replay = endpoint(flags.kv_replay_port, "replay") if flags.kv_replay_batches else None
        return EventPublisher(rank, endpoint(flags.kv_events_port, "events"), replay, flags.kv_replay_batches)

    def _listen(self, app: WorkerApp, listener: socket.socket) -> None:
        try:
            listener.listen()
        except OSError as error:
            raise SetupError(f"cannot listen on port {listener.getsockname()[1]}: {error}") from error
        server = worker_server(app, graceful_seconds=int(self._flags.drain_seconds) + 2)
        self._http = server, asyncio.create_task(server.serve([listener]))
        info, (host, port, *_) = self.dispatcher.info, listener.getsockname()
        log.info(
            "serving %s on %s port %d: %d rank(s) of %d blocks of %d tokens",
            *(self._flags.model, host, port, self._flags.dp_size, info.num_blocks, info.block_size),
        )

    def _new_link(self, app: WorkerApp, publishers: list[EventPublisher], folder: str) -> "Link":
        from engine_adapters.npu_worker.link import Link, LinkError

        sources = [(each.endpoint, each.replay_endpoint) for each in publishers]
        try:
            return Link(self._flags.coordinator, app, sources, folder, api_key=self._flags.api_key)
        except LinkError as error:
            raise SetupError(str(error)) from error


def _socket_folder(stack: contextlib.AsyncExitStack) -> str:
    """Where a linked worker keeps its Unix sockets. Only this user can enter it."""
    advice = "set TMPDIR to a writable folder with a short path"
    try:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="npu-worker-"))
    except OSError as error:
        raise SetupError(f"cannot make a folder for the link's sockets ({error}); {advice}") from error
    if len(os.fsencode(folder)) > _MAX_FOLDER_BYTES:
        raise SetupError(f"{folder} is too long a path for the link's sockets; {advice}")
    return folder
