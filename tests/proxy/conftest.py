"""A front end and a conductor in this process, before engines that send exactly the bytes that a test gives them."""

import asyncio
import json
import time

import httpx
import msgspec
import pytest

from coordinator.conductor.server.link import ClientLink
from coordinator.conductor.server.service import ConductorService
from coordinator.config.schema import Config, ModelConfig
from coordinator.core.fleet import Instance, Rank
from coordinator.ipc import dial
from coordinator.ipc.conductor import MAGIC, Place, SetFleet
from coordinator.ipc.front_end import Configure
from coordinator.proxy.assembly import Proxy
from coordinator.routing import conductor_links
from coordinator.tokenizer.backend import use_one_thread
from coordinator.tokenizer.model import ModelTokenizer
from engine_adapters.chat.dialects import dialect_name

DIALECT = dialect_name("vllm", None)


class PastMagic(ClientLink):
    unskipped = len(MAGIC)

    def data_received(self, data):
        skipped, self.unskipped = self.unskipped, max(self.unskipped - len(data), 0)
        super().data_received(data[skipped:])


class Rig:
    """Whichever engine takes a request plays the next script: bytes to write, events to wait for, None to close."""

    def __init__(self):
        self.proxy = Proxy()
        self.conductor = ConductorService()
        self.scripts = []
        self.requests = []
        self.heads = []
        self.engine_connections = set()
        self.delayed = None
        """Set it to a list, and placements wait there."""
        self._listeners = []
        self.http = self.proxy.http

    async def start(self, *instances, conductor=True, **sections):
        """Each instance is a dict of fields."""
        loop = asyncio.get_running_loop()
        links = await loop.create_server(
            lambda: PastMagic(None, self._receive, self.conductor.link_closed), "127.0.0.1"
        )
        front = await loop.create_server(self.http.protocol, "127.0.0.1")
        self._listeners += [links, front]
        self.client = httpx.AsyncClient(base_url=f"http://{address(front)}", timeout=20, trust_env=False)
        urls = [f"http://{address(links)}"] * conductor
        self.config = msgspec.convert(sections | {"conductor": {"urls": urls}}, Config)
        self.instances = []
        for name, fields in zip("abcd", instances or [{}, {}], strict=False):
            self._listeners.append(listener := await asyncio.start_server(self._play, "127.0.0.1"))
            fields = {"id": name, "model": "m", "ranks": (Rank(0, 0),), "block_size": 16, "dialect": DIALECT} | fields
            self.instances.append(Instance(url=f"{fields.pop('scheme', 'http')}://{address(listener)}", **fields))
        self.publish()
        await self.proxy.core.prompts.wait_for_tokenizer("m")
        await self.until(lambda: self.proxy.core.conductor.links.channel or not conductor)

    def publish(self):
        self.conductor.receive(self, SetFleet(self.instances, self.config.scheduler))
        self.proxy.configure(Configure(0, self.config, [ModelConfig(name="m", tokenizer="t")], self.instances, {}))

    def change(self, index, **fields):
        self.instances[index] = msgspec.structs.replace(self.instances[index], **fields)
        self.publish()

    def place_delayed(self):
        delayed, self.delayed = self.delayed, None
        for link, message in delayed:
            self.conductor.receive(link, message)

    def in_ledger(self):
        return sum(
            self.conductor.scheduler.rank_load((each.id, 0), time.monotonic()).in_flight for each in self.instances
        )

    def last_record(self):
        return self.proxy.requests.find(None, False, 1)[0]

    async def until(self, condition):
        async with asyncio.timeout(20):
            while not condition():
                await asyncio.sleep(0.005)

    async def close(self):
        await self.client.aclose()
        await self.proxy.close()
        self.proxy.engines.configure([], {}, self.config.timeouts)
        for each in (*self._listeners, *self.engine_connections):
            each.close()
        await asyncio.sleep(0.01)

    def _receive(self, link, message):
        if self.delayed is not None and (self.delayed or isinstance(message, Place)):
            self.delayed.append((link, message))
        else:
            self.conductor.receive(link, message)

    async def _play(self, reader, writer):
        self.engine_connections.add(writer)
        try:
            while True:
                head = await reader.readuntil(b" HTTP/1.1\r\n") + await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(head.rpartition(b"content-length: ")[2]))
                self.heads.append(head)
                self.requests.append(json.loads(body) if body.startswith(b"{") else {})
                for step in self.scripts.pop(0) if self.scripts else ():
                    if step is None:
                        return
                    if isinstance(step, asyncio.Event):
                        await step.wait()
                    else:
                        writer.write(step)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self.engine_connections.discard(writer)
            writer.close()


def address(listener):
    return f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"


@pytest.fixture(scope="session")
def loaded_tokenizer(smol_tokenizer):
    use_one_thread()
    return ModelTokenizer.load(ModelConfig(tokenizer=str(smol_tokenizer)))


@pytest.fixture
async def rig(loaded_tokenizer, monkeypatch):
    monkeypatch.setattr(ModelTokenizer, "load", lambda settings: loaded_tokenizer)
    # A pause of this process, or a delayed placement, must not look like the conductor's death.
    monkeypatch.setattr(conductor_links, "SILENCE_SECONDS", 60)
    monkeypatch.setattr(dial, "DIAL_SECONDS", 60)
    rig = Rig()
    yield rig
    await rig.close()
