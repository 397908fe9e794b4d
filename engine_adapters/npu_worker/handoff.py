"""One rank's side of prefill/decode: ties the scheduler's blocks to the transfers that read and write them.

The rule throughout is that a block is given back only when its transfer has ended, never when its request has.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from engine_adapters.npu_worker.core.batching import Batch, Chunk
from engine_adapters.npu_worker.core.sequence import Sequence
from engine_adapters.npu_worker.kv import (
    KvManager,
    Layout,
    Mismatch,
    Outcome,
    Peer,
    Push,
    SettingsError,
    TransferError,
    TransferSettings,
)
from engine_adapters.npu_worker.kv.settings import secret_from_environment
from engine_adapters.npu_worker.ranks.rank import RankInfo, RankSink
from engine_adapters.npu_worker.rendezvous import Rendezvous
from engine_adapters.npu_worker.request import InvalidRequest, Output, Request, SetupError
from engine_adapters.npu_worker.settings import Settings

if TYPE_CHECKING:
    from engine_adapters.npu_worker.ranks.paged_rank import PagedRank

T = TypeVar("T")

PUSH_LEASES = 4
"""A push is awaited for this many leases, because its wait includes the other worker's queue and prefill."""

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Incoming:
    source: Rendezvous | None
    """None for a push."""
    cancel: Callable[[], object] | None = None
    """Set once it has begun."""


@dataclass(slots=True)
class _Outgoing:
    target: Rendezvous
    key: str
    sent_blocks: int
    pushes: list[Push] = field(default_factory=list)


class Handoff:
    """Sends and receives one rank's KV for prefill/decode, and holds the blocks while they move."""

    def __init__(self, settings: Settings, index: int, info: RankInfo, rank: "PagedRank", sink: RankSink) -> None:
        self._settings = settings
        self._rank = rank
        self._sink = sink
        self._blocks = rank.scheduler.blocks
        self._group = info.group(settings.model)
        self._secret = os.fsencode(secret_from_environment())
        self._loop = asyncio.get_running_loop()
        self._incoming: dict[Sequence, _Incoming] = {}
        self._outgoing: dict[Sequence, _Outgoing] = {}
        self.received_tokens = 0
        self.failed_transfers = 0
        layers = rank.runner.kv_layers()
        *_, kv_heads, head_dim = layers[0][0].shape
        dtype = str(layers[0][0].dtype).removeprefix("torch.")
        layout = Layout(settings.model.rstrip("/"), dtype, info.block_size, kv_heads, head_dim)
        try:
            transfer = TransferSettings.parse(settings.kv_transfer_config or "{}")
            self.manager = KvManager(layout, transfer, role=settings.role, rank=index)
            with contextlib.ExitStack() as undo:
                undo.callback(self.manager.close)
                self._pool = self.manager.adopt(layers)
                undo.pop_all()
        except (SettingsError, TransferError) as error:
            raise SetupError(str(error)) from error

    def add(self, sequence: Sequence, params: dict[str, Any]) -> None:
        sends, receives = bool(params.get("do_remote_decode")), bool(params.get("do_remote_prefill"))
        if sends and receives:
            raise InvalidRequest("kv_transfer_params ask for both do_remote_prefill and do_remote_decode")
        if (sends and self._settings.role == "decode") or (receives and self._settings.role == "prefill"):
            raise InvalidRequest(f"these kv_transfer_params are not for a worker with --role {self._settings.role}")
        if receives:
            self._incoming[sequence] = _Incoming(None if params.get("metaserver") else self._accept(params))
            sequence.remote_prefill = True
        elif sends and params.get("remote_host") is not None:
            target = self._accept(params)
            first = target.cached_tokens // self._blocks.block_size
            self._outgoing[sequence] = _Outgoing(target, target.key(sequence), first)
        else:
            sequence.keep_blocks = sends

    def refuse(self, request: Request) -> None:
        """Lets the prefill worker free what it holds for a request that we will not serve."""
        params = request.kv_transfer_params
        if isinstance(params, dict) and params.get("do_remote_prefill"):
            with contextlib.suppress(InvalidRequest, OverflowError, TypeError):
                self._decline(self._accept(params), Sequence(0, request.prompt_token_ids, salt=request.cache_salt))

    def abort(self, sequence: Sequence) -> None:
        if outgoing := self._outgoing.pop(sequence, None):
            for push in outgoing.pushes:
                push.abort()
        self.stop_receiving(sequence)

    def stop_receiving(self, sequence: Sequence) -> None:
        incoming = self._incoming.get(sequence)
        if incoming is not None and incoming.cancel is not None:
            incoming.cancel()
        elif incoming is not None:
            del self._incoming[sequence]
            sequence.remote_prefill = False
            if incoming.source is not None:
                self._decline(incoming.source, sequence)

    def before(self, batch: Batch) -> Callable[[int], None] | None:
        """Returns what the runner is to call as each layer's KV is written, if anything is being pushed."""
        if not batch.copies:
            self._receive(batch)
        pushes = [push for chunk in batch.prefills if chunk.sequence in self._outgoing and (push := self._push(chunk))]

        def layer_ready(layer: int) -> None:
            for push in pushes:
                push.layer_ready(layer)

        return layer_ready if pushes else None

    def after(self, batch: Batch) -> None:
        if batch.copies:
            self._receive(batch)

    def finish(self, sequence: Sequence) -> dict[str, Any] | None:
        """For a prompt that is to be pulled, returns the parameters for its decode worker."""
        self._outgoing.pop(sequence, None)
        if not sequence.keep_blocks:
            return None
        offer = self._issue(sequence.cached_tokens or 0)
        blocks = sequence.blocks[: self._blocks_for(sequence.prompt_tokens)]
        ended = self._attempt(
            lambda: self.manager.offer(offer.key(sequence), self._pool, blocks, self._settings.kv_lease_seconds)
        )
        self._when(ended, partial(self._offer_ended, sequence))
        return None if ended.done() else {"do_remote_prefill": True, "do_remote_decode": False} | offer.params()

    async def close(self) -> None:
        await asyncio.to_thread(self.manager.close)
        self._pool.drop_tensors()

    def _offer_ended(self, sequence: Sequence, _: Future[Outcome]) -> None:
        self._blocks.free(sequence)
        self._rank.wake()

    def _push(self, chunk: Chunk) -> Push | None:
        sequence, size = chunk.sequence, self._blocks.block_size
        outgoing = self._outgoing[sequence]
        start = outgoing.sent_blocks
        end = chunk.end // size if chunk.end < sequence.prompt_tokens else self._blocks_for(sequence.prompt_tokens)
        if end <= start:
            return None
        held, target = sequence.blocks[:end], outgoing.target
        try:
            push = self.manager.push(
                Peer(target.host, target.port),
                outgoing.key,
                self._pool,
                held[start:],
                first=start - target.cached_tokens // size,
                timeout_seconds=PUSH_LEASES * self._settings.kv_lease_seconds,
            )
        except TransferError as error:
            self._count_failure(error)
            return None
        self._blocks.device.hold(held)
        self._when(push.done, partial(self._push_ended, held))
        outgoing.sent_blocks = end
        outgoing.pushes.append(push)
        return push

    def _push_ended(self, held: list[int], done: Future[None]) -> None:
        self._blocks.device.release(held)
        self._rank.wake()
        if error := done.exception():
            self._count_failure(error)

    def _receive(self, batch: Batch) -> None:
        for sequence in batch.receivers:
            if incoming := self._incoming.get(sequence):
                first = sequence.computed_tokens // self._blocks.block_size
                begin = self._expect if incoming.source is None else self._pull
                ended = self._attempt(partial(begin, sequence, incoming, first))
                least_seconds = self._rank.runner.transfer_seconds(sequence.prompt_tokens - sequence.computed_tokens)
                self._when(ended, partial(self._received, sequence), self._loop.time() + least_seconds)
            else:
                self._rank.scheduler.received(sequence, complete=False)

    def _pull(self, sequence: Sequence, incoming: _Incoming, first: int) -> Future[Any]:
        source = incoming.source
        assert source is not None
        transfer = self.manager.pull(
            Peer(source.host, source.port),
            source.key(sequence),
            self._pool,
            sequence.blocks[first:],
            first=first,
            timeout_seconds=self._settings.kv_lease_seconds,
        )
        incoming.cancel = transfer.abort
        return transfer.done

    def _expect(self, sequence: Sequence, incoming: _Incoming, first: int) -> Future[Any]:
        ours = self._issue(sequence.computed_tokens)
        key = ours.key(sequence)
        seconds = PUSH_LEASES * self._settings.kv_lease_seconds
        ended = self.manager.expect(key, self._pool, sequence.blocks[first:], seconds)
        incoming.cancel = partial(self.manager.remove_key, key)
        params = {"do_remote_prefill": False, "do_remote_decode": True} | ours.params()
        self._sink.outputs([(sequence.id, Output([], kv_transfer_params=params))])
        return ended

    def _received(self, sequence: Sequence, ended: Future[Any]) -> None:
        incoming = self._incoming.pop(sequence, None)
        source = incoming.source if incoming else None
        problem = ended.exception() or (None if ended.result() in (None, "filled") else ended.result())
        if problem is None:
            self.received_tokens += sequence.prompt_tokens - sequence.computed_tokens
            if source is not None:
                sequence.cached_tokens = source.cached_tokens
        elif source is not None:
            self._decline(source, sequence)
        if problem is not None and sequence.finish_reason is None:
            self._count_failure(problem)
            if isinstance(problem, Mismatch):
                self._rank.abort(sequence.id)
                self._sink.outputs([(sequence.id, Output.refusal(InvalidRequest(f"the workers differ: {problem}")))])
        self._rank.scheduler.received(sequence, complete=problem is None)
        self._rank.wake()

    def _decline(self, source: Rendezvous, sequence: Sequence) -> None:
        with contextlib.suppress(TransferError):
            self.manager.pull(Peer(source.host, source.port), source.key(sequence), self._pool, [])

    def _accept(self, params: dict[str, Any]) -> Rendezvous:
        peer = Rendezvous.accept(params, self._secret)
        if peer.engine_id != self._group:
            raise InvalidRequest("the prefill and decode workers differ in model, dtype or block size")
        return peer

    def _issue(self, cached_tokens: int) -> Rendezvous:
        return Rendezvous.issue(self._group, *self.manager.address, cached_tokens, self._secret)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._blocks.block_size)

    def _count_failure(self, problem: object) -> None:
        self.failed_transfers += 1
        log.warning("a KV transfer failed: %s", problem)

    @staticmethod
    def _attempt(start: Callable[[], Future[T]]) -> Future[T]:
        """A transfer that cannot start ends like one that broke."""
        try:
            return start()
        except TransferError as error:
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed

    def _when(self, ended: Future[T], then: Callable[[Future[T]], None], not_before: float = 0.0) -> None:
        def from_any_thread(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._loop.call_at, not_before, then, ended)

        ended.add_done_callback(from_any_thread)
