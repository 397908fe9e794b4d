"""Keeps clients' connections within the process's limit on open files."""

import resource
from collections import OrderedDict
from typing import Protocol

MAX_CONNECTIONS = 1 << 16
SPARE_FILES = 64
"""For logs, listeners and the links to the supervisor and the conductors."""
FILES_PER_REQUEST = 2
BUSY_SHARE = 7 / 8
"""The other slots are for connections that have just arrived, so that they can at least be told to come back."""


class Connection(Protocol):
    """Whatever holds a client's socket."""

    def abort(self) -> None: ...


class ConnectionSlots:
    """Makes room for a new connection by closing the one that has gone longest without a request in progress."""

    def __init__(self) -> None:
        self._busy: set[Connection] = set()
        self._idle: OrderedDict[Connection, None] = OrderedDict()
        self.read_file_limit()

    def read_file_limit(self) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        fitting = MAX_CONNECTIONS if files == resource.RLIM_INFINITY else (files - SPARE_FILES) // FILES_PER_REQUEST
        self.limit = max(8, min(fitting, MAX_CONNECTIONS))

    @property
    def is_empty(self) -> bool:
        return not (self._busy or self._idle)

    @property
    def busy_limit(self) -> int:
        return int(self.limit * BUSY_SHARE)

    def add(self, connection: Connection) -> None:
        while self._idle and len(self._idle) + len(self._busy) >= self.limit:
            self._idle.popitem(last=False)[0].abort()
        self._idle[connection] = None

    def remove(self, connection: Connection) -> None:
        self._busy.discard(connection)
        self._idle.pop(connection, None)

    def mark_busy(self, connection: Connection) -> bool:
        """False if too many are busy already."""
        if connection in self._idle:
            if len(self._busy) >= self.busy_limit:
                return False
            del self._idle[connection]
            self._busy.add(connection)
        return True

    def mark_idle(self, connection: Connection) -> None:
        if connection in self._busy:
            self._busy.remove(connection)
            self._idle[connection] = None
