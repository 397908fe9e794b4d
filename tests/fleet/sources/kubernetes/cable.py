import asyncio
import contextlib

from coordinator.demo.launch import free_ports
from tests.support.background import on_loop


class Cable:
    """A TCP relay to a loopback port, which can be cut and mended."""

    def __init__(self, target_port):
        self.port = free_ports()
        self._target_port = target_port
        self._writers = []
        self._server = None

    @on_loop
    async def mend(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", self.port)
        return self

    @on_loop
    def cut(self):
        if self._server is not None:
            self._server.close()
        for writer in self._writers:
            writer.transport.abort()
        self._writers = []

    @on_loop
    def mute(self):
        """Connections that are open now stay open and carry nothing, as behind a firewall that forgot them."""
        for writer in self._writers:
            writer.transport.pause_reading()

    async def _relay(self, reader, writer):
        self._writers.append(writer)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
        self._writers.append(far_writer)
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

    def __enter__(self):
        return self.mend()

    def __exit__(self, *_):
        self.cut()
