"""The engine as a Python class. docs/worker.md is its manual."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar

from engine_adapters.chat.errors import RenderError
from engine_adapters.npu_worker.assembly import build_dispatcher, load_renderer
from engine_adapters.npu_worker.core.cost import CostModel
from engine_adapters.npu_worker.core.events import AllBlocksCleared, BlockRemoved, BlockStored
from engine_adapters.npu_worker.dispatcher import OnEvents, OnOutput
from engine_adapters.npu_worker.request import (
    DuplicateRequest,
    EngineUnavailable,
    InvalidRequest,
    Logprob,
    Output,
    QueueFull,
    Quotas,
    Request,
    Sampling,
    SetupError,
    WorkerError,
)
from engine_adapters.npu_worker.settings import Settings

__all__ = [
    "AllBlocksCleared",
    "BlockRemoved",
    "BlockStored",
    "CostModel",
    "DuplicateRequest",
    "Engine",
    "EngineUnavailable",
    "InvalidRequest",
    "Logprob",
    "Output",
    "QueueFull",
    "Quotas",
    "Request",
    "Sampling",
    "Settings",
    "SetupError",
    "WorkerError",
]

T = TypeVar("T")

CALL_SECONDS = 30.0


class Engine:
    """An LLM engine that runs in a thread of its own and can be called from any thread, even from its callbacks.

    Callbacks run in that thread, so they must be quick. A wait that runs out raises TimeoutError.
    """

    def __init__(
        self, settings: Settings, on_output: OnOutput | None = None, on_events: OnEvents | None = None
    ) -> None:
        self._dispatcher = build_dispatcher(settings, load_renderer(settings))
        self._dispatcher.on_events = on_events
        self._on_output = on_output
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._run, name="npu-worker-engine", daemon=True)
        self._ready: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._closing = asyncio.Event()
        self._closed = False

    def start(self, timeout_seconds: float = 1800.0) -> Self:
        """Loads the model. An engine starts only once."""
        if self._closed or self._thread.ident is not None:
            raise EngineUnavailable("the engine has been started or closed before")
        self._thread.start()
        self._ready.result(timeout_seconds)
        return self

    def close(self, timeout_seconds: float = CALL_SECONDS) -> None:
        """Ends the open requests with the reason "abort", and waits for the engine's threads."""
        self._closed = True
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.call_soon_threadsafe(self._closing.set)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(timeout_seconds)
            if self._thread.is_alive():
                raise TimeoutError("the engine is still loading, or finishing a step")

    def __enter__(self) -> Self:
        return self if self._loop is not None else self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def encode(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        """The token ids of a text, or of a list of chat messages."""
        renderer = self._dispatcher.renderer
        try:
            if isinstance(prompt, str):
                return renderer.encode_text(prompt)
            return renderer.encode_chat({"messages": prompt})
        except RenderError as error:
            raise InvalidRequest(str(error)) from None

    def submit(
        self, request: Request, on_output: OnOutput | None = None, timeout_seconds: float = CALL_SECONDS
    ) -> None:
        """Returns once the request is accepted. Its outputs go to `on_output`, or else to the engine's default."""
        self._call(self._submission(request, on_output), timeout_seconds)

    async def submit_async(
        self, request: Request, on_output: OnOutput | None = None, timeout_seconds: float = CALL_SECONDS
    ) -> None:
        await asyncio.wait_for(asyncio.wrap_future(self._post(self._submission(request, on_output))), timeout_seconds)

    def generate(self, request: Request, timeout_seconds: float = 600.0) -> Output:
        """Waits for the whole reply. On a timeout the request is stopped."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("a callback cannot wait for a reply; use submit")
        reply = self._schedule(self._generate(request))
        try:
            return reply.result(timeout_seconds)
        finally:
            reply.cancel()

    async def generate_async(self, request: Request, timeout_seconds: float = 600.0) -> Output:
        return await asyncio.wait_for(asyncio.wrap_future(self._schedule(self._generate(request))), timeout_seconds)

    def stop(self, request_id: str, timeout_seconds: float = CALL_SECONDS) -> bool:
        """Its last output has the reason "abort". False if the id is not in flight."""
        return self._call(lambda: self._dispatcher.stop(request_id), timeout_seconds)

    def quotas(self, rank: int | None = None, timeout_seconds: float = CALL_SECONDS) -> Quotas:
        """Of one rank, or summed over all."""
        return self._call(lambda: self._dispatcher.quotas(rank), timeout_seconds)

    @property
    def in_progress(self) -> int:
        """Requests accepted and not yet finished."""
        return self._dispatcher.in_progress

    def hold(self, count: int, timeout_seconds: float = CALL_SECONDS) -> None:
        """Holds new requests back until `count` are queued or the time is up, so that they start as one batch."""
        self._call(lambda: self._dispatcher.hold(count, timeout_seconds), CALL_SECONDS)

    def _run(self) -> None:
        asyncio.run(self._live())

    async def _live(self) -> None:
        try:
            await self._dispatcher.start()
        except Exception as error:
            await self._dispatcher.close()
            self._ready.set_exception(error)
            return
        self._loop = asyncio.get_running_loop()
        self._ready.set_result(None)
        if not self._closed:  # It may have been closed while the model was loading.
            await self._closing.wait()
        self._loop = None
        await self._dispatcher.close()

    async def _generate(self, request: Request) -> Output:
        total, finished = Output([], request_id=request.id), asyncio.Event()

        def gather(output: Output) -> None:
            total.extend(output)
            if output.finish_reason is not None:
                finished.set()

        self._dispatcher.submit(request, gather)
        try:
            await finished.wait()
        finally:
            if not finished.is_set():
                self._dispatcher.stop(request.id)
        return total

    def _submission(self, request: Request, on_output: OnOutput | None) -> Callable[[], None]:
        callback = on_output or self._on_output
        if callback is None:
            raise InvalidRequest("give the request or the engine an on_output callback")
        return lambda: self._dispatcher.submit(request, callback)

    def _call(self, action: Callable[[], T], timeout_seconds: float) -> T:
        if threading.current_thread() is self._thread:
            return action()
        result = self._post(action)
        try:
            return result.result(timeout_seconds)
        except TimeoutError:
            if result.cancel():
                raise
            return result.result(CALL_SECONDS)  # It began just now, and never waits.

    def _post(self, action: Callable[[], T]) -> concurrent.futures.Future[T]:
        result: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(action())
                except Exception as error:
                    result.set_exception(error)

        self._running_loop().call_soon_threadsafe(run)
        return result

    def _schedule(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        try:
            return asyncio.run_coroutine_threadsafe(work, self._running_loop())
        except EngineUnavailable:
            work.close()
            raise

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        loop = self._loop
        if loop is None:
            raise EngineUnavailable(self._dispatcher.unavailable or "the engine has been closed")
        return loop
