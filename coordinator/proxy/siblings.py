"""Keeps the inference port answering while one of several front ends is frozen, busy or restarting.

The kernel gives each new connection to one front end's socket, whether or not that process is running. So the
supervisor hands every front end the others' sockets too, and a few times a second each takes what waits on them.
"""

import select
import socket
from collections.abc import Iterable, Iterator

MOST_AT_ONCE = 1024


class SiblingSockets:
    """The listening sockets of the other front ends."""

    def __init__(self, sockets: Iterable[socket.socket]) -> None:
        self._sockets = {each.fileno(): each for each in sockets}
        self._poll = select.poll()
        for descriptor, listener in self._sockets.items():
            listener.setblocking(False)
            self._poll.register(descriptor, select.POLLIN)

    def take_waiting(self) -> Iterator[socket.socket]:
        for descriptor, _ in self._poll.poll(0) if self._sockets else ():
            for _ in range(MOST_AT_ONCE):
                try:
                    connection, _ = self._sockets[descriptor].accept()
                except OSError:
                    # Nothing more waits there, or its owner has not begun to listen.
                    break
                yield connection

    def close(self) -> None:
        while self._sockets:
            self._sockets.popitem()[1].close()
