"""Who may use the admin port, and how much they may send."""

import asyncio

import pytest

NEW = {"url": "http://engine:8000"}


async def test_the_key_guards_everything_but_the_probes(admin):
    client, runtime = admin(admin={"api_key": "secret"})
    for path in ("/metrics", "/instances", "/requests", "/speeds", "/openapi.json", "/status", "/livez/"):
        assert (await client.get(path)).status_code == 401
    for wrong in (b"Bearer secre", b"Basic secret", b"secret", "Bearer é".encode()):
        assert (await client.post("/instances", json=NEW, headers={"authorization": wrong})).status_code == 401
    assert not runtime.membership.members
    probes = ("/livez", "/readyz", "/startup", "/liveness", "/readiness")
    assert [(await client.get(path)).status_code for path in probes] == [200, 503, 200, 200, 200]
    assert (await client.get("/instances", headers={"authorization": "bearer secret"})).status_code == 200
    assert (await client.get("/instances", headers={"X-Motor-Management-Key": "secret"})).status_code == 200
    assert (await client.get("/instances", headers={"X-Motor-Management-Key": "wrong"})).status_code == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.example"},
        {"origin": "http://127.0.0.1:3000"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"origin": "http://rebound.example", "host": "rebound.example"},
    ],
    ids=str,
)
async def test_another_sites_page_cannot_change_a_keyless_fleet(admin, headers):
    client, runtime = admin()
    assert (await client.post("/instances", json=NEW, headers=headers)).status_code == 403
    assert not runtime.membership.members


@pytest.mark.parametrize("host", ["localhost:8081", "[::1]:8081", "127.0.0.1:8081"])
async def test_our_own_page_can(admin, host):
    client, _ = admin()
    headers = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
    assert (await client.post("/instances", json=NEW, headers=headers)).status_code == 201


async def test_a_port_that_is_opened_on_purpose_answers_to_any_name(admin):
    client, _ = admin(admin={"allow_unauthenticated": True})
    assert (await client.get("/metrics", headers={"host": "coordinator.svc"})).status_code == 200


async def test_bodies_are_bounded_in_size_depth_and_time(admin):
    client, _ = admin(listen={"max_body_bytes": 100, "upload_timeout_seconds": 0.1})

    async def endless():
        while True:
            yield b" " * 65536

    async def stalled():
        yield b"{"
        await asyncio.sleep(60)

    assert (await client.post("/explain", content=b" " * 101)).status_code == 413
    assert (await client.post("/instances", content=endless())).status_code == 413
    assert (await client.post("/instances", content=stalled())).status_code == 408
    assert (await client.post("/instances/refresh", content=b'{"x":' + b"[" * 100_000)).status_code == 400


async def test_secrets_are_never_shown_and_the_environment_is_never_read(admin, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    client, runtime = admin()
    replies = [
        await client.post("/instances", json=NEW | {"api_key": "hunter2", "model": "${SECRET}"}),
        await client.post("/instances", json={"url": "http://me:hunter2@engine"}),
        await client.get("/instances"),
        await client.get("/metrics"),
    ]
    assert [reply.status_code for reply in replies] == [201, 400, 200, 200]
    assert not any("hunter2" in reply.text for reply in replies)
    assert runtime.membership.members["engine:8000"].wanted.instance.api_key == "hunter2"


@pytest.mark.parametrize("key", ["block_size", "dp_size", "bootstrap_port"])
async def test_a_huge_number_in_a_new_instance_is_refused(admin, key):
    client, runtime = admin()
    reply = await client.post("/instances", json={"url": "http://engine", key: 2**64})
    assert (reply.status_code, runtime.membership.members) == (400, {})
    assert key in reply.json()["error"]["message"]
