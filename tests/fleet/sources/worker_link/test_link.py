"""Both ends of the link in one process, with a small app in place of the worker and no front end."""

import asyncio
import contextlib
import random
import socket
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
import zmq
import zmq.asyncio
from fastapi import FastAPI
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from coordinator.admin.routes import worker_link
from coordinator.config.schema import Admin, Conductor, Config
from coordinator.fleet.membership import Membership
from coordinator.fleet.resolve import resolve
from engine_adapters.discovery.facts import EngineFacts
from engine_adapters.npu_worker.link import Link, LinkError, frames, tunnel
from engine_adapters.npu_worker.link.dialler import KEY_VARIABLE, link_url
from engine_adapters.npu_worker.publisher import EventPublisher

KEY = "admin-key"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
REGISTER = frames.Register(frames.VERSION, "worker", 0, False)


async def until(condition):
    async with asyncio.timeout(30):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value


class App:
    """/echo returns its body, and /endless streams until its client goes."""

    def __init__(self):
        self.sent_bytes = self.disconnects = 0

    async def __call__(self, scope, receive, send):
        body = b""
        while (message := await receive()).get("more_body"):
            body += message["body"]
        await send({"type": "http.response.start", "status": 200})
        if scope["path"] == "/echo":
            await send({"type": "http.response.body", "body": body + message["body"]})
            return
        gone = asyncio.create_task(receive())
        while not gone.done():
            await send({"type": "http.response.body", "body": bytes(1 << 16), "more_body": True})
            self.sent_bytes += 1 << 16
            await asyncio.sleep(0)
        self.disconnects += 1


@pytest.fixture
async def site(monkeypatch, tmp_path_factory):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    config = Config(admin=Admin(api_key=KEY))
    membership, admin = Membership(config), FastAPI()
    admin.include_router(worker_link.router(SimpleNamespace(membership=membership, config=config)))
    server = uvicorn.Server(uvicorn.Config(admin, lifespan="off", log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, tasks = f"http://127.0.0.1:{listener.getsockname()[1]}", []
        serving = asyncio.create_task(server.serve([listener]))

        def dial(sources=()):
            link = Link(url, app, sources, str(tmp_path_factory.mktemp("link")), name="worker")
            tasks.append(asyncio.create_task(link.run()))
            return link

        async def member(other_than=None):
            return await until(lambda: (found := membership.members.get("link-worker")) is not other_than and found)

        async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
            app = App()
            yield SimpleNamespace(
                url=link_url(url), membership=membership, dial=dial, member=member, app=app, client=client, tasks=tasks
            )
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        server.should_exit = True
        await serving


@contextlib.asynccontextmanager
async def registered(site):
    async with connect(site.url, additional_headers=AUTHORIZED, proxy=None) as websocket:
        await websocket.send(frames.encode([REGISTER]))
        assert frames.decode(await websocket.recv()) == [frames.Registered("link-worker")]
        yield websocket


async def until_closed(websocket):
    async with asyncio.timeout(30):
        with contextlib.suppress(ConnectionClosed):
            while True:
                await websocket.recv()


async def test_a_restarted_worker_takes_the_place_of_one_lost_on_its_host(site):
    async def link_and_break(name):
        async with connect(site.url, additional_headers=AUTHORIZED, proxy=None) as websocket:
            await websocket.send(frames.encode([frames.Register(frames.VERSION, name, 0, False)]))
            await websocket.recv()
            lost_meanwhile = list(site.membership.lost)
        await until(lambda: f"link-{name}" in site.membership.lost)
        return lost_meanwhile

    assert await link_and_break("node-1-0a0a") == []
    assert await link_and_break("node-2-0b0b") == ["link-node-1-0a0a"]
    assert await link_and_break("node-1-0c0c") == ["link-node-2-0b0b"]


async def test_many_requests_of_any_size_share_the_link(site):
    site.dial()
    url = (await site.member()).wanted.instance.url
    bodies = [random.Random(size).randbytes(size) for size in (9 << 20, 1 << 20, *range(60))]
    replies = await asyncio.gather(*(site.client.post(f"{url}/echo", content=body) for body in bodies))
    assert [reply.content for reply in replies] == bodies


async def test_a_stalled_reader_holds_up_only_its_own_request_and_leaving_aborts_it(site):
    site.dial()
    url = (await site.member()).wanted.instance.url
    async with site.client.stream("GET", f"{url}/endless") as stalled:
        quiet_rounds, seen = 0, 0
        while quiet_rounds < 20:
            assert (await site.client.post(f"{url}/echo", content=b"hello")).content == b"hello"
            quiet_rounds, seen = quiet_rounds + 1 if site.app.sent_bytes == seen else 0, site.app.sent_bytes
            # Most of this is the kernel's buffers for the reader's own socket.
            assert seen < 32 << 20
        async for _ in stalled.aiter_raw():
            if site.app.sent_bytes > seen + (1 << 20):
                break
    await until(lambda: site.app.disconnects == 1)


async def test_a_lost_link_breaks_its_requests_at_both_ends_and_the_worker_returns(site):
    site.dial()
    first = await site.member()
    async with site.client.stream("GET", f"{first.wanted.instance.url}/endless") as reply:
        async with registered(site):
            with pytest.raises(httpx.TransportError):
                async for _ in reply.aiter_raw():
                    pass
        await until(lambda: site.app.disconnects == 1)

    async def serves():
        with contextlib.suppress(httpx.TransportError):
            url = (await site.member(other_than=first)).wanted.instance.url
            return (await site.client.post(f"{url}/echo", content=b"back", timeout=5)).content == b"back"

    async with asyncio.timeout(30):
        while not await serves():
            await asyncio.sleep(0.05)


async def test_each_ranks_events_and_replay_reach_the_gateways_own_ports(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ipc")
    publishers = [
        EventPublisher(0, f"ipc://{folder}/events", f"ipc://{folder}/replay", 10),
        EventPublisher(1, "tcp://127.0.0.1:*", "tcp://127.0.0.1:*", 10),
    ]
    site.dial([(each.endpoint, each.replay_endpoint) for each in publishers])
    instance = resolve((await site.member()).wanted.instance, EngineFacts(), "model").instance
    with zmq.asyncio.Context() as context:
        for publisher, rank in zip(publishers, instance.ranks, strict=True):
            assert rank.events.endpoint.startswith("tcp://127.0.0.1:") and rank.events.endpoint != publisher.endpoint
            with context.socket(zmq.SUB) as live, context.socket(zmq.DEALER) as replay:
                live.subscribe(b"")
                live.connect(rank.events.endpoint)
                while not await live.poll(50):
                    publisher.publish([])
                _, number, payload = await live.recv_multipart()
                assert payload[-1] == rank.dp_rank
                replay.connect(rank.events.replay_endpoint)
                await replay.send_multipart([b"", number])
                assert (await replay.recv_multipart())[-2:] == [number, payload]
            publisher.close()


async def test_a_conductor_on_another_host_is_not_sent_to_its_own_loopback(site):
    site.membership.configure(Config(conductor=Conductor(urls=("http://conductor.invalid:13333",))))
    site.dial([("ipc://unused", None)])
    assert not (await site.member()).wanted.instance.kv_events.enabled


async def test_a_worker_that_drains_leaves_and_does_not_dial_again(site):
    link = site.dial()
    member = await site.member()
    await until(lambda: link._tunnel)
    await link.drain(30)
    await asyncio.wait_for(site.tasks[0], 30)
    assert member.draining and not site.membership.members


@pytest.mark.parametrize(
    "headers", [{}, {"Authorization": "Bearer wrong"}, AUTHORIZED | {"Origin": "http://page.invalid"}]
)
async def test_a_wrong_key_or_a_web_page_is_refused_before_it_can_register(site, headers):
    with pytest.raises(InvalidStatus, match="403"):
        await connect(site.url, additional_headers=headers, proxy=None)


async def test_a_worker_with_the_wrong_key_says_which_variable_to_set(site, monkeypatch, caplog):
    monkeypatch.setenv(KEY_VARIABLE, "wrong")
    site.dial()
    await until(lambda: f"set {KEY_VARIABLE}" in caplog.text)
    assert not site.membership.members


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ('{"node_id": 1}', "binary"),
        (frames.encode([frames.Heartbeat()]), "must be a registration"),
        (frames.encode([frames.Register(2, "worker", 0, False)]), "version 1"),
        (frames.encode([frames.Register(1, "two\nlines", 0, False)]), "regex"),
        (frames.encode([frames.Register(1, "worker", 10**6, False)]), "<= 256"),
    ],
)
async def test_a_bad_registration_is_refused_with_its_cause(site, message, reason):
    async with connect(site.url, additional_headers=AUTHORIZED, proxy=None) as websocket:
        await websocket.send(message)
        assert reason in frames.decode(await websocket.recv())[0].reason
    assert not site.membership.members


@pytest.mark.parametrize("message", [b"\xc1", frames.encode([frames.Open(0, "http")]), frames.encode([REGISTER])])
async def test_a_bad_frame_ends_the_membership(site, message):
    async with registered(site) as websocket:
        await websocket.send(message)
        await until_closed(websocket)
    assert not site.membership.members


async def test_a_silent_worker_is_dropped(site, monkeypatch, caplog):
    monkeypatch.setattr(tunnel, "HEARTBEAT_SECONDS", 0.01)
    async with registered(site) as websocket:
        await until_closed(websocket)
    assert not site.membership.members and "no heartbeat" in caplog.text


def test_a_damaged_message_is_frames_or_a_link_error():
    rng, refused = random.Random(0), 0
    sample = frames.encode([REGISTER, frames.Open(1, "events", 3), frames.Data(1, b"token"), frames.Credit(1, 9)])
    for _ in range(20_000):
        data, start = bytearray(sample), rng.randrange(len(sample))
        data[start : start + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        try:
            assert all(isinstance(frame, frames.Frame) for frame in frames.decode(bytes(data)))
        except LinkError:
            refused += 1
    assert refused > 10_000


def test_a_worker_with_more_ranks_than_a_link_takes_is_told_so():
    with pytest.raises(LinkError, match="--dp-size is at most 256"):
        Link("coordinator.invalid", App(), [("ipc://unused", None)] * 257, "unused")


def test_the_coordinators_address_is_read_as_people_write_it():
    assert link_url(" coordinator:8081/ ") == link_url("HTTP://coordinator:8081/link") == "ws://coordinator:8081/link"
    assert link_url("https://[::1]/admin") == "wss://[::1]/admin/link"
    for bad in ("", "ftp://host", "http://host:port", "http://user:key@host", "http://a..b"):
        with pytest.raises(LinkError, match="--coordinator"):
            link_url(bad)
