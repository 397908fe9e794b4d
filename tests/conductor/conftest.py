import asyncio
import contextlib
from functools import partial

import pytest

from coordinator.conductor.server.link import ClientLink
from coordinator.conductor.server.port_mux import PortMux
from coordinator.conductor.server.service import ConductorService
from coordinator.demo.launch import free_ports
from coordinator.ipc import dial
from tests.conductor.rig import Client, Engine


@pytest.fixture(autouse=True)
def patient_dial(monkeypatch):
    """Front ends dial again after a timeout, and these tests' clients do not."""
    monkeypatch.setattr(dial, "DIAL_SECONDS", 60)


@pytest.fixture
async def engines():
    made = []

    def make(**settings):
        made.append(Engine(**settings))
        return made[-1]

    yield make
    for engine in made:
        engine.close()


@pytest.fixture
async def conductors():
    """Starts services in this process, on real sockets. Each comes with a connected client."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(snapshot_file=None, api_key=None):
            service = ConductorService(snapshot_file)
            port = free_ports()
            new_link = partial(ClientLink, api_key, service.receive, service.link_closed)
            server = await asyncio.get_running_loop().create_server(partial(PortMux, new_link), "127.0.0.1", port)
            task = asyncio.create_task(service.run())

            async def stop():
                task.cancel()
                server.close()
                service.stop()
                for rank in list(service.ingest.by_rank):
                    service.ingest.close(rank)
                await asyncio.sleep(0)

            stack.push_async_callback(stop)
            url = f"http://127.0.0.1:{port}"
            client = await Client.connect(url, api_key=api_key)
            client.service, client.stop, client.url, client.port = service, stop, url, port
            return client

        yield start
