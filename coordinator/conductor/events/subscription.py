"""Follows one ZMQ event stream: connects, reads, replays, and connects again."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Protocol

import zmq
from zmq.utils.monitor import parse_monitor_message

from coordinator.conductor.events.sequencer import Sequencer, Sink
from coordinator.conductor.events.sockets import CONNECT_SECONDS, Reader, find_listener, new_context
from coordinator.conductor.events.time_slicer import TimeSlicer
from coordinator.core.fleet import EventSource
from engine_adapters.events import END_OF_REPLAY, split_message

log = logging.getLogger(__name__)

LIVE_QUEUE_LENGTH = 256
"""Beyond this, a backlog waits at the engine, whose queue is far longer."""
REPLAY_QUEUE_LENGTH = 10_000
CONCURRENT_REPLAYS = 16
REPLAY_SECONDS = 3.0
"""A replay has failed if the engine sends nothing for this long."""
REPLAY_REST_SECONDS = 5.0
MAX_REPLAY_ROUNDS = 64
RETRY_SECONDS = (0.05, 5.0)
"""Between these, the pause before connecting again is a tenth of how long that has been failing."""


class Consumer(Sink, Protocol):
    """Receives a subscription's batches, and news of whether they can be trusted."""

    def garbled(self) -> None: ...

    def set_trusted(self, trusted: bool) -> None:
        """False from when the engine may have restarted until that is settled."""


class Subscribers:
    """The ZMQ context, time slicer, counters and replay limit that all subscriptions share."""

    def __init__(self) -> None:
        self.context = new_context()
        self.slicer = TimeSlicer()
        self.totals: Counter[str] = Counter()
        self.replay_slots = asyncio.Semaphore(CONCURRENT_REPLAYS)


class Subscription:
    """Stays connected to one ZMQ event stream, and fetches the replays that its sequencer asks for."""

    def __init__(
        self,
        shared: Subscribers,
        name: str,
        source: EventSource,
        consumer: Consumer,
        can_wait: Callable[[], bool] = lambda: False,
    ) -> None:
        """While `can_wait` holds, live messages are left to gather for a moment. Call `flush` when it may end."""
        self.source = source
        self.sequencer = Sequencer(consumer)
        self.connected = False
        self.connected_at = -math.inf
        self.connections = 0
        self.replay_works: bool | None = None
        self.problem: str | None = None
        """Why the last attempt to connect failed."""
        self._shared = shared
        self._name = name
        self._consumer = consumer
        self._can_wait = can_wait
        self._live: Reader | None = None
        self._answer: Reader | None = None
        self._answered = asyncio.Event()
        self._steps = 0
        self._may_be_alone = False
        """Whether the next live message is the first since the socket was empty."""
        self._exclusive_work: list[Iterator[None]] = []
        self._rest_until = 0.0
        self._failing_since = time.monotonic()
        self._retry_now = asyncio.Event()
        self._replaying: asyncio.Task[None] | None = None
        self.task = asyncio.create_task(self._follow())

    @property
    def replaying(self) -> bool:
        return self._replaying is not None

    def close(self) -> None:
        self.task.cancel()
        self._exclusive_work.clear()
        self._disconnect()

    def run_exclusive(self, work: Iterator[None]) -> None:
        """Runs the work in slices. No message is applied until it is done."""
        self._exclusive_work.append(work)
        self._wake()

    def retry_connection(self) -> None:
        """The engine has probably come up."""
        self._failing_since = time.monotonic()
        self._retry_now.set()

    def flush(self) -> None:
        """Reads the messages that were left to gather. A new message cannot do that: only the first one signals."""
        self._shared.slicer.flush(self._step)

    def doubt(self) -> None:
        self._consumer.set_trusted(False)
        self.sequencer.doubt()
        self._replay_afresh()

    def resync(self) -> None:
        self._exclusive_work.clear()
        self.sequencer.resync()
        self._rest_until = 0.0
        self._replay_afresh()

    def catch_up(self) -> None:
        if self.connected and self.replay_works and self._replaying is None:
            self.sequencer.catch_up()
            self._replay_afresh()

    async def _follow(self) -> None:
        while True:
            began = time.monotonic()
            try:
                await self._stay_connected()
            except (OSError, ValueError, zmq.ZMQError) as error:
                self.problem = str(error) or "no ZMQ publisher answers"
            except Exception:
                log.exception("%s: following the event stream failed", self._name)
            finally:
                self._disconnect()
            if self.connected_at >= began:
                log.info("%s: the event stream at %s was cut", self._name, self.source.endpoint)
                self._consumer.set_trusted(False)
                self._failing_since = time.monotonic()
            self._retry_now.clear()
            pause_seconds = min(max(RETRY_SECONDS[0], (time.monotonic() - self._failing_since) / 10), RETRY_SECONDS[1])
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_seconds):
                    await self._retry_now.wait()

    async def _stay_connected(self) -> None:
        """Each connection gets a new socket, so that no message from before a restart is left in its queue."""
        bind = self.source.bind
        endpoint = self.source.endpoint if bind else await find_listener(self.source.endpoint)
        live = self._live = Reader(self._shared.context.socket(zmq.SUB), self._live_arrived)
        changed = asyncio.Event()
        watched = zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        address = f"inproc://monitor-{id(self)}-{time.monotonic_ns()}"
        with contextlib.closing(Reader(live.socket.get_monitor_socket(watched, address), changed.set)) as monitor:
            try:
                live.socket.subscribe(b"")
                live.attach(endpoint, LIVE_QUEUE_LENGTH, bind=bind)
                peers = 0
                while True:
                    while (frames := monitor.receive()) is None:
                        changed.clear()
                        async with asyncio.timeout(None if bind or self.connected else CONNECT_SECONDS):
                            await changed.wait()
                    event = parse_monitor_message(frames)["event"]
                    if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                        self._joined()
                    elif event != zmq.EVENT_DISCONNECTED:
                        peers += 1
                    elif (peers := peers - 1) <= 0 and self.connected:
                        return
                    elif not bind:
                        raise ConnectionError("what listens there is not a ZMQ publisher")
            finally:
                # ZMQ's one I/O thread would block for ever on an event for a monitor that has no reader.
                if not live.socket.closed:
                    live.socket.monitor(None, 0)

    def _joined(self) -> None:
        self.connected, self.connected_at, self.problem, self._rest_until = True, time.monotonic(), None, 0.0
        self._shared.totals["reconnects"] += self.connections > 0
        self.connections += 1
        self.sequencer.reconnected()
        self._replay_afresh()

    def _disconnect(self) -> None:
        self.connected = False
        self._stop_replay()
        if self._live is not None:
            self._live.socket.monitor(None, 0)
            self._live.close()
            self._live = None

    def _live_arrived(self) -> None:
        slicer, self._may_be_alone = self._shared.slicer, True
        (slicer.postpone if self._can_wait() else slicer.wake)(self._step)

    def _wake(self) -> None:
        self._shared.slicer.wake(self._step)

    def _step(self) -> bool:
        self._steps += 1
        if self._exclusive_work:
            try:
                next(self._exclusive_work[0])
            except Exception as error:
                del self._exclusive_work[0]
                if not isinstance(error, StopIteration):
                    log.exception("%s: work on a snapshot or a large batch failed", self._name)
            return True
        reader = self._live if self._replaying is None else self._answer
        if reader is None or not self.connected or (frames := reader.receive()) is None:
            return False
        message = split_message(frames)
        if message is None:
            self._consumer.garbled()
        elif reader is self._live:
            self.sequencer.live(*message)
            if self.sequencer.wants_replay:
                self._replay_afresh()
            elif self._may_be_alone:
                # Asking costs less than a read that fails, but in a backlog it would be one more call for each.
                self._may_be_alone = False
                return bool(self._exclusive_work) or reader.readable()
        elif message[0] == END_OF_REPLAY:
            self.sequencer.replay_ended()
            self._close_answer()
        elif not self.sequencer.replayed(*message):
            self._close_answer()
        return True

    def _replay_afresh(self) -> None:
        self._stop_replay()
        if not self.connected:
            return
        if self.source.replay_endpoint is None or time.monotonic() < self._rest_until:
            self._do_without_replay()
            self._settled()
        else:
            self._replaying = asyncio.create_task(self._replay(self.source.replay_endpoint))

    async def _replay(self, endpoint: str) -> None:
        for _ in range(MAX_REPLAY_ROUNDS):
            try:
                address = await find_listener(endpoint)
                async with self._shared.replay_slots:
                    await self._ask(address)
                self.replay_works = True
            except (OSError, ValueError, zmq.ZMQError) as error:
                self._close_answer()
                self.sequencer.replay_failed()
                if not self.sequencer.wants_replay:
                    self._note_failure(endpoint, error)
            if not self.sequencer.wants_replay:
                break
        self._do_without_replay()
        self._replaying = None
        self._settled()

    async def _ask(self, address: str) -> None:
        self._answered.clear()
        answer = self._answer = Reader(self._shared.context.socket(zmq.DEALER), self._wake)
        answer.attach(address, REPLAY_QUEUE_LENGTH)
        answer.socket.send_multipart([b"", self.sequencer.start_replay().to_bytes(8)], zmq.NOBLOCK)
        while not self._answered.is_set():
            steps = self._steps
            try:
                async with asyncio.timeout(REPLAY_SECONDS):
                    await self._answered.wait()
            except TimeoutError:
                if steps == self._steps and not answer.readable() and not self._answered.is_set():
                    raise
                self._wake()

    def _note_failure(self, endpoint: str, error: Exception) -> None:
        if isinstance(error, TimeoutError):
            self._rest_until = time.monotonic() + REPLAY_REST_SECONDS
        if self.replay_works is not False:
            log.warning(
                "%s: no replay from %s (%s), so lost events will cost its cache hits; set the engine's replay_endpoint",
                self._name,
                endpoint,
                str(error) or "timed out",
            )
        self.replay_works = False

    def _do_without_replay(self) -> None:
        while self.sequencer.wants_replay:
            self.sequencer.replay_failed()

    def _settled(self) -> None:
        self._consumer.set_trusted(True)
        self._wake()

    def _stop_replay(self) -> None:
        if self._replaying is not None:
            self._replaying.cancel()
            self._replaying = None
        self._close_answer()

    def _close_answer(self) -> None:
        if self._answer is not None:
            self._answer.close()
            self._answer = None
            self._answered.set()
