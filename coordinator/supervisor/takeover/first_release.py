"""Takes the ports of a `serve` of the first release, which cannot offer them.

Its listening sockets are copied out of its processes with pidfd_getfd(2). When it stops, it resets each connection
that it has accepted and not yet read. So before it is told to stop, the kernel is made to give all new connections to
a socket that only we have.
"""

import asyncio
import contextlib
import ctypes
import os
import signal
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from coordinator.config.schema import Config
from coordinator.process.listening import bound_to, shared_sockets
from coordinator.supervisor.ports import InheritedPorts, PortError
from coordinator.supervisor.runtime import Runtime
from coordinator.supervisor.takeover.predecessor import Predecessor
from coordinator.supervisor.takeover.protocol import Offer
from engine_adapters.discovery.addresses import host_port

READ_SECONDS = 1.0
"""Time for it to read the requests on the connections that it has accepted."""
CLOSE_SECONDS = 2.0
"""Time for its front ends to stop accepting, after SIGTERM."""

_PIDFD_GETFD = 438
_SO_ATTACH_REUSEPORT_CBPF = 51
_SO_DETACH_REUSEPORT_BPF = 68
_BPF_RETURN_CONSTANT = 0x06


class FirstRelease(Predecessor):
    """A `serve` that the operator has named by its process id."""

    def __init__(self, pid: int, config: Config) -> None:
        """Raises PortError."""
        listen, admin = config.listen, config.admin
        try:
            self._process = os.pidfd_open(pid)
            theirs = [each for child in _front_ends(pid) for each in _listeners(child)]
            theirs = bound_to(theirs, listen.host, listen.port)
            if not theirs:
                raise OSError(f"it is not a serve that listens on {host_port(listen.host, listen.port)}")
            their_admin = bound_to(list(_listeners(pid)), admin.host, admin.port)
            for each in (*theirs, *their_admin):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            self._ours = shared_sockets(listen.host, listen.port)
            our_admin = shared_sockets(their_admin[0].getsockname()[0], admin.port)[0] if their_admin else None
        except PermissionError:
            reason = "copying its sockets takes the same user, and the right to trace it (see docs/restarts.md)"
            raise PortError(f"cannot take over from process {pid}: {reason}") from None
        except (OSError, OverflowError, AttributeError) as error:
            raise PortError(f"cannot take over from process {pid}: {error}") from None
        super().__init__(pid, InheritedPorts([*theirs, *self._ours], our_admin), Offer())
        self._theirs = theirs
        self._their_admin = their_admin

    def why_not_replace(self, runtime: Runtime) -> str | None:
        return runtime.unready_reason()

    async def replace(self) -> None:
        for ours in self._ours:
            _receive_all(ours, sum(each.getsockname() == ours.getsockname() for each in self._theirs))
        if self.ports.admin is not None:
            # This stays in force. Its /readyz fails while it drains, and its socket closes only afterwards.
            _receive_all(self.ports.admin, 1)
            self._their_admin.pop().close()
        await asyncio.sleep(READ_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._process, signal.SIGTERM)
        os.close(self._process)
        asyncio.get_running_loop().call_later(CLOSE_SECONDS, self._share_evenly)

    def _share_evenly(self) -> None:
        for ours in self._ours:
            with contextlib.suppress(OSError):
                ours.setsockopt(socket.SOL_SOCKET, _SO_DETACH_REUSEPORT_BPF, 0)


def _front_ends(pid: int) -> Iterator[int]:
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_child = f"\nPPid:\t{pid}\n".encode() in (folder / "status").read_bytes()
            if is_child and b"\0coordinator.proxy\0" in (folder / "cmdline").read_bytes():
                yield int(folder.name)


def _listeners(pid: int) -> Iterator[socket.socket]:
    """Copies of the process's listening TCP sockets."""
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [row.split() for table in tables if table.exists() for row in table.read_text().splitlines()[1:]]
    listening = {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}
    libc, process = ctypes.CDLL(None, use_errno=True), os.pidfd_open(pid)
    try:
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if (target := str(link.readlink())) in listening:
                    listening.remove(target)
                    if (copy := libc.syscall(_PIDFD_GETFD, process, int(link.name), 0)) < 0:
                        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
                    yield socket.socket(fileno=copy)
    finally:
        os.close(process)


def _receive_all(listener: socket.socket, earlier_sockets: int) -> None:
    """The kernel numbers the sockets that share a port as they begin to listen, and lets a program pick among them."""
    listener.listen(socket.SOMAXCONN)
    program = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN_CONSTANT, 0, 0, earlier_sockets))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, struct.pack("HP", 1, ctypes.addressof(program)))
