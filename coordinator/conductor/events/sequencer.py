"""Puts one rank's batches in order, and notices loss and restarts. It has no sockets and no clock.

Sequence numbers do not prove continuity, since a restart can look like a gap. So a replay starts at the last batch
that was applied, and that batch must come back with the same digest.
"""

from typing import NamedTuple, Protocol

from xxhash import xxh3_64_intdigest


class Position(NamedTuple):
    """A batch's place in its stream: its sequence number and a digest of its bytes."""

    seq: int
    digest: int


class Sink(Protocol):
    """Receives a sequencer's batches, in order."""

    def apply(self, payload: bytes) -> None: ...

    def drop(self) -> None:
        """Nothing that was applied can be trusted."""

    def confirm(self) -> None:
        """The engine is the one that sent the last batch applied."""


class Sequencer:
    """Passes one rank's batches on in order, and asks for a replay when some may be missing."""

    def __init__(self, sink: Sink) -> None:
        self.last: Position | None = None
        self.wants_replay = False
        """While this is set, call `start_replay` and pass the answer to `replayed`, in place of live messages."""
        self.gaps = 0
        self.restarts = 0
        self._sink = sink
        self._last_live: int | None = None
        self._held: tuple[Position, bytes] | None = None
        """The out-of-order live message that made a replay necessary. It is applied after the replay."""
        self._contradicted = False
        self._in_doubt = False
        self._confirming = False
        self._progress = False
        self._hole_after: Position | None = None
        self._abandoned_seq = -1
        """The last sequence number before the blocks were dropped for lack of a replay. A lower one is a restart."""

    def live(self, seq: int, payload: bytes) -> None:
        position = Position(seq, xxh3_64_intdigest(payload))
        last, last_live, self._last_live = self.last, self._last_live, seq
        if self._abandoned_seq >= 0:
            self.restarts += seq <= self._abandoned_seq
            self._abandoned_seq = -1
        if seq == (0 if last is None else last.seq + 1):
            self._apply(position, payload)
            return
        if last is not None:
            if position == last or (last_live is not None and last_live < seq < last.seq):
                return  # A replay has overtaken the live messages.
            if seq > last.seq:
                self.gaps += 1
            elif last_live is not None or seq == last.seq:
                self._restarted()
                if seq == 0:
                    self._apply(position, payload)
                    return
        self._held, self._contradicted = (position, payload), False
        self.wants_replay = True

    def doubt(self) -> None:
        """The engine may have restarted: the blocks stay only if a replay confirms them."""
        self._in_doubt = self.wants_replay = True

    def reconnected(self) -> None:
        self._last_live = self._held = None
        self.doubt()

    def catch_up(self) -> None:
        """The last batch may have been lost. Nothing is dropped if there is no replay."""
        self.wants_replay = True

    def resync(self) -> None:
        self._drop()
        self.wants_replay = True

    def start_replay(self) -> int:
        """The first sequence number to ask for."""
        self._confirming, self._progress = self.last is not None, False
        if self.last is None:
            return 0
        return self.last.seq if self._held is None else min(self.last.seq, self._held[0].seq)

    def replayed(self, seq: int, payload: bytes) -> bool:
        """False means that the rest of this answer is of no use, and another replay is wanted."""
        position = Position(seq, xxh3_64_intdigest(payload))
        if self._held is not None and self._held[0].seq == seq:
            self._contradicted = self._held[0] != position
        last = self.last
        if last is not None and seq < last.seq:
            return True
        if last is not None and seq == last.seq:
            if position != last:
                self._restarted()
                return False
            if self._confirming:
                self._confirming = self._in_doubt = False
                self._sink.confirm()
            return True
        if last is not None and (self._confirming or seq > last.seq + 1):
            if not self._confirming and self._hole_after != last:
                # The engine's socket drops what we do not read in time, so a hole is worth one more request.
                self._hole_after = last
                return False
            self._drop()
        self._apply(position, payload)
        self._progress = True
        return True

    def replay_ended(self) -> None:
        if self._confirming:
            self._restarted()
        else:
            self._finish()

    def replay_failed(self) -> None:
        """There was no answer, or it stopped short of the end marker."""
        if self._progress:
            self._progress = False
            return
        if self.last is not None and self._held is not None and self._held[0].seq <= self.last.seq:
            self._restarted()
        elif self.last is not None and self._in_doubt:
            self._abandoned_seq = self.last.seq
            self._drop()
        self._finish()

    def _finish(self) -> None:
        held, self._held = self._held, None
        self.wants_replay = self._in_doubt = self._confirming = False
        if held is None:
            return
        if self.last is not None:
            if self._contradicted or held[0].seq > self.last.seq + 1:
                self._drop()
            elif held[0].seq <= self.last.seq:
                return
        self._apply(*held)

    def _apply(self, position: Position, payload: bytes) -> None:
        self.last = position
        self._sink.apply(payload)

    def _restarted(self) -> None:
        self.restarts += 1
        self._drop()

    def _drop(self) -> None:
        self.last, self._confirming, self._in_doubt = None, False, False
        self._sink.drop()
