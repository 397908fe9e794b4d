"""One MindIE model instance as a rank. MindIE does the batching, the KV cache and the sampling."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from engine_adapters.npu_worker.mindie.bridge import Bridge, Statistics, load_module
from engine_adapters.npu_worker.mindie.config import find_config, read_config
from engine_adapters.npu_worker.ranks.rank import RankInfo, RankSink, RankStats
from engine_adapters.npu_worker.request import Output, Request, SetupError
from engine_adapters.npu_worker.settings import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")

INIT_SECONDS = 1500.0
FIRST_STATISTICS_SECONDS = 10.0
ACKNOWLEDGEMENT_SECONDS = 60.0
SHUTDOWN_SECONDS = 20.0


@dataclass(slots=True)
class _MindieRequest:
    request: Request
    remaining_tokens: int
    unacknowledged: asyncio.TimerHandle


class MindieRank:
    """A rank that passes its requests to one MindIE model instance."""

    _bridge: Bridge
    _sink: RankSink

    def __init__(self, settings: Settings, rank: int) -> None:
        self._api = load_module()
        self._path = find_config(settings.mindie_config, os.environ)
        self._config = read_config(self._path)
        if rank >= len(self._config.devices) or not self._config.devices[rank]:
            raise SetupError(f"{self._path}: BackendConfig.npuDeviceIds has no devices for rank {rank}")
        self._settings = settings
        self._rank = rank
        self._manager: Any = None
        self._open: dict[int, _MindieRequest] = {}
        self._statistics = Statistics()
        self._sized = asyncio.Event()

    async def start(self, sink: RankSink) -> RankInfo:
        self._sink = sink
        self._bridge = Bridge(self._api, self)
        try:
            positions = await _in_thread(self._initialise, INIT_SECONDS)
        except TimeoutError:
            raise SetupError(f"MindIE did not start within {INIT_SECONDS:g} s") from None
        except RuntimeError as error:
            raise SetupError(f"MindIE did not start: {' '.join(str(error).split())}") from None
        limits = [n for n in (positions, self._config.deployment.max_seq_len, self._settings.max_model_len) if n]
        if not limits:
            raise SetupError("MindIE does not tell the model's context length; give --max-model-len")
        max_model_len, block_size = min(limits), self._config.schedule.cache_block_size
        try:
            await asyncio.wait_for(self._sized.wait(), FIRST_STATISTICS_SECONDS)
        except TimeoutError:
            log.warning("MindIE does not tell the size of its cache; --num-blocks can")
        num_blocks = (
            self._statistics.total_npu_block_num or self._settings.num_blocks or -(-max_model_len // block_size)
        )
        return RankInfo(num_blocks, block_size, max_model_len, dtype="mindie", publishes_events=False)

    def add(self, ticket: int, request: Request) -> None:
        assert request.sampling.max_tokens is not None
        self._bridge.submit(ticket, request)
        timer = asyncio.get_running_loop().call_later(ACKNOWLEDGEMENT_SECONDS, self._give_up, ticket)
        self._open[ticket] = _MindieRequest(request, request.sampling.max_tokens, timer)

    def abort(self, ticket: int) -> None:
        if self._forget(ticket):
            self._bridge.stop(ticket)

    def stats(self) -> RankStats:
        told, schedule = self._statistics, self._config.schedule
        # MindIE's figures lag, so the count of requests is ours, and only its split is MindIE's.
        running = min(told.running_request_num or 0, len(self._open))
        return RankStats(
            running=running,
            waiting=len(self._open) - running,
            free_blocks=_first_known(told.remain_blocks, told.free_npu_block_num),
            free_slots=_first_known(told.remain_prefill_slots, schedule.max_prefill_batch_size),
            free_tokens=_first_known(told.remain_prefill_tokens, schedule.max_prefill_tokens),
            queried_tokens=told.all_radix_match_num or 0,
            hit_tokens=told.npu_radix_match_hit_num or 0,
            preemptions=told.cumulative_preempt_count or 0,
        )

    async def close(self) -> None:
        for ticket in list(self._open):
            self.abort(ticket)
        manager, self._manager = self._manager, None
        if manager is not None:
            try:
                await _in_thread(manager.shutdown, SHUTDOWN_SECONDS)
            except (TimeoutError, RuntimeError) as error:
                log.warning("MindIE did not shut down cleanly: %r", error)

    def on_acknowledgement(self, ticket: int, refusal: str | None) -> None:
        entry = self._open.get(ticket)
        if refusal is not None:
            self._fail(ticket, f"MindIE refused the request: {refusal}")
        elif entry is not None:
            entry.unacknowledged.cancel()
        else:
            # Our stop may have overtaken the request, and so have found nothing to stop.
            self._bridge.stop(ticket)

    def on_output(self, ticket: int, output: Output, is_final: bool) -> None:
        if entry := self._open.get(ticket):
            entry.unacknowledged.cancel()
            _apply_limits(entry, output)
            if output.finish_reason is not None:
                self._forget(ticket)
            if output.token_ids or output.finish_reason is not None:
                self._sink.outputs([(ticket, output)])
        if ticket not in self._open and not is_final:
            self._bridge.stop(ticket)

    def on_statistics(self, statistics: Statistics) -> None:
        self._statistics = statistics
        if statistics.total_npu_block_num:
            self._sized.set()

    def _initialise(self) -> int:
        manager = self._bridge.new_manager(str(self._path))
        status = manager.init(self._rank, set(self._config.devices[self._rank]))
        if not status.is_ok():
            raise RuntimeError(status.status_msg())
        self._manager = manager
        return int(manager.get_max_position_embeddings())

    def _give_up(self, ticket: int) -> None:
        self._bridge.stop(ticket)
        self._fail(ticket, f"MindIE did not take the request within {ACKNOWLEDGEMENT_SECONDS:g} s")

    def _fail(self, ticket: int, reason: str) -> None:
        if self._forget(ticket):
            self._sink.outputs([(ticket, Output([], "error", error=reason))])

    def _forget(self, ticket: int) -> bool:
        entry = self._open.pop(ticket, None)
        if entry is not None:
            entry.unacknowledged.cancel()
        return entry is not None


def _apply_limits(entry: _MindieRequest, output: Output) -> None:
    """Cuts at a stop token or at max_tokens. A step may bring several tokens, and not every release obeys the limit."""
    sampling = entry.request.sampling
    for count, token in enumerate(output.token_ids, 1):
        if token in sampling.stop_token_ids or count == entry.remaining_tokens:
            del output.token_ids[count:]
            output.finish_reason, output.error = "stop" if token in sampling.stop_token_ids else "length", None
            break
    entry.remaining_tokens -= len(output.token_ids)
    output.logprobs = None if sampling.logprobs is None else (output.logprobs or [])[: len(output.token_ids)]


def _first_known(*counts: int | None) -> int:
    return next((count for count in counts if count is not None), 0)


async def _in_thread(call: Callable[[], T], timeout_seconds: float) -> T:
    """A daemon thread, as a native call that hangs would keep an executor's thread, and so the process, alive."""
    result = Future[T]()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="mindie", daemon=True).start()
    return await asyncio.wait_for(asyncio.wrap_future(result), timeout_seconds)
