"""Takes the ports of a `serve` of the first release, which cannot offer them.

Its listening sockets are copied out of its processes with pidfd_getfd(2). When it stops, it resets each connection
that it has accepted and not yet read. So before it is told to stop, the kernel is made to give all new connections to
a socket that only we have.
"""

import asyncio
import contextlib
import ctypes
import os
import re
import signal
import socket
import struct
from pathlib import Path

from coordinator.config.schema import Config
from coordinator.process.listening import shared_sockets
from coordinator.supervisor.ports import InheritedPorts, PortError
from coordinator.supervisor.runtime import Runtime
from coordinator.supervisor.takeover.predecessor import Predecessor
from coordinator.supervisor.takeover.protocol import Offer

READ_SECONDS = 1.0
"""Time for it to read the requests on the connections that it has accepted."""
CLOSE_SECONDS = 2.0
"""Time for its front ends to stop accepting, after SIGTERM."""

_LISTENING = "0A"
_PIDFD_GETFD = 438
_SO_ATTACH_REUSEPORT_CBPF = 51
_SO_DETACH_REUSEPORT_BPF = 68
_BPF_RETURN_CONSTANT = 0x06
_FRONT_END_COMMAND = re.compile(rb"\0-m\0coordinator\.proxy\0\d+\0$")
"""Later releases give their front ends more arguments."""


class FirstRelease(Predecessor):
    """A `serve` of the first release, found by `find_first_release`."""

    def __init__(self, pid: int, front_ends: list[int], config: Config) -> None:
        """Raises PortError."""
        listen, admin = config.listen, config.admin
        try:
            self._process = os.pidfd_open(pid)
            theirs = [each for child in front_ends for each in _copy_listeners(child, listen.host, listen.port)]
            their_admin = _copy_listeners(pid, admin.host, admin.port)
            for each in (*theirs, *their_admin):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            self._ours = shared_sockets(listen.host, listen.port)
            our_admin = shared_sockets(their_admin[0].getsockname()[0], admin.port)[0] if their_admin else None
        except PermissionError:
            reason = "copying its sockets takes the same user, and the right to trace it (see docs/restarts.md)"
            raise PortError(f"cannot take over from process {pid}: {reason}") from None
        except (OSError, AttributeError) as error:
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


def find_first_release(config: Config) -> FirstRelease | None:
    """The one of this user whose front ends listen on the inference port, if any. Raises PortError."""
    front_ends: dict[int, list[int]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (
                folder.stat().st_uid == os.geteuid()
                and _FRONT_END_COMMAND.search((folder / "cmdline").read_bytes())
                and _listening_descriptors(int(folder.name), config.listen.host, config.listen.port)
            ):
                parent = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
                front_ends.setdefault(parent, []).append(int(folder.name))
    # Front ends that have lost their supervisor are stopping, and their new parent must get no signal.
    for pid, children in front_ends.items():
        with contextlib.suppress(FileNotFoundError):
            if b"serve" in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                return FirstRelease(pid, children, config)
    return None


def _listening_descriptors(pid: int, host: str, port: int) -> list[int]:
    """The process's descriptors that listen on this address, one for each socket."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    addresses = {_as_in_proc(family, str(address[0]), port) for family, *_, address in found}
    tables = [Path(f"/proc/self/net/{name}") for name in ("tcp", "tcp6")]
    rows = [row.split() for table in tables if table.exists() for row in table.read_text().splitlines()[1:]]
    listening = {f"socket:[{row[9]}]" for row in rows if row[3] == _LISTENING and row[1] in addresses}
    descriptors = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if (target := str(link.readlink())) in listening:
                descriptors[target] = int(link.name)
    return list(descriptors.values())


def _as_in_proc(family: int, address: str, port: int) -> str:
    words = struct.iter_unpack("I", socket.inet_pton(family, address))
    return "".join(f"{word:08X}" for (word,) in words) + f":{port:04X}"


def _copy_listeners(pid: int, host: str, port: int) -> list[socket.socket]:
    libc, process = ctypes.CDLL(None, use_errno=True), os.pidfd_open(pid)
    copies = []
    try:
        for descriptor in _listening_descriptors(pid, host, port):
            if (copy := libc.syscall(_PIDFD_GETFD, process, descriptor, 0)) < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            copies.append(socket.socket(fileno=copy))
    finally:
        os.close(process)
    return copies


def _receive_all(listener: socket.socket, earlier_sockets: int) -> None:
    """The kernel numbers the sockets that share a port as they begin to listen, and lets a program pick among them."""
    listener.listen(socket.SOMAXCONN)
    program = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN_CONSTANT, 0, 0, earlier_sockets))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, struct.pack("HP", 1, ctypes.addressof(program)))
