"""Gathers a request's body from the pieces in which it arrives."""

import io

FEW_PIECES = 8


class Upload:
    """A few pieces are copied once, at the end. More go into one buffer, so that the body is not in memory twice."""

    __slots__ = ("_buffer", "_pieces")

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._buffer: io.BytesIO | None = None

    def add(self, piece: bytes) -> None:
        if self._buffer is not None:
            self._buffer.write(piece)
        elif len(self._pieces) < FEW_PIECES:
            self._pieces.append(piece)
        else:
            self._buffer = io.BytesIO()
            self._buffer.writelines([*self._pieces, piece])
            self._pieces.clear()

    def whole(self) -> bytes:
        return b"".join(self._pieces) if self._buffer is None else self._buffer.getvalue()
