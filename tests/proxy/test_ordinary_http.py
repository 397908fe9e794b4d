"""What browsers, SDKs and proxies really send works, or is refused in words that name the cause."""

import asyncio
import gzip

import pytest

from tests.proxy.wire import completion, whole

PAGE = "https://chat.example.com"
PREFLIGHT = {"origin": PAGE, "access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
KEYS = [{"name": "k", "key": "k"}]
ANY_ORIGIN = b"access-control-allow-origin: *\r\n"
HELLO = {"prompt": "Hello"}


async def test_a_listed_origin_is_allowed_without_a_key_and_can_read_every_reply(rig):
    await rig.start({}, listen={"cors_origins": ["https://Chat.example.com/"]}, api_keys=KEYS)
    preflight = await rig.client.options("/v1/chat/completions", headers=PREFLIGHT)
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "x-api-key")
    rig.scripts = [whole(completion("a", "stop"), headers=ANY_ORIGIN)]
    keyed = {"origin": PAGE, "x-api-key": "k"}
    replies = [
        await rig.client.post("/v1/completions", json=HELLO, headers=keyed),
        await rig.client.get("/v1/models", headers=keyed),
        await rig.client.post("/v1/completions", json=HELLO, headers={"origin": PAGE}),
    ]
    assert [each.status_code for each in replies] == [200, 200, 401]
    assert [each.headers.get_list("access-control-allow-origin") for each in [preflight, *replies]] == [[PAGE]] * 4
    assert "x-kv-instance" in replies[0].headers["access-control-expose-headers"]
    assert len(rig.requests) == 1


async def test_for_other_origins_the_engine_decides(rig):
    await rig.start({})
    rig.scripts = [whole({}, headers=ANY_ORIGIN + b"access-control-allow-headers: x-api-key\r\n"), whole({}, 400)]
    allowed = await rig.client.options("/v1/messages", headers=PREFLIGHT)
    assert (allowed.status_code, allowed.headers["access-control-allow-headers"]) == (200, "x-api-key")
    ours = await rig.client.post("/v1/completions", json={"model": "none"}, headers={"origin": PAGE})
    assert (ours.status_code, ours.headers["access-control-allow-origin"]) == (404, "*")
    refused = await rig.client.options("/v1/messages", headers=PREFLIGHT | {"origin": "https://other.example"})
    assert (refused.status_code, "access-control-allow-origin" in refused.headers) == (403, False)
    assert "listen.cors_origins" in refused.text


async def test_a_request_that_needs_no_preflight_has_the_engine_asked_once(rig):
    await rig.start({})
    rig.scripts = [whole({}, headers=ANY_ORIGIN)]
    for _ in range(2):
        assert (await rig.client.get("/v1/models", headers={"origin": PAGE})).headers[
            "access-control-allow-origin"
        ] == "*"
    assert len(rig.requests) == 1


async def raw(rig, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.client.base_url.port)
    writer.write(request)
    try:
        return await reader.read()
    finally:
        writer.close()


async def test_spare_slashes_and_a_whole_url_reach_the_route(rig):
    await rig.start({})
    for target in (b"/v1/completions/", b"//v1//completions", b"http://front-end/v1/completions"):
        rig.scripts = [whole(completion("a", "stop"))]
        request = b"POST %b?beta=true HTTP/1.1\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{}" % target
        assert (await raw(rig, request)).startswith(b"HTTP/1.1 200")
        assert rig.heads[-1].startswith(b"POST /v1/completions?beta=true ")
    assert (await rig.client.get("/v1/models/")).json()["object"] == "list"


async def test_refusals_name_their_cause(rig):
    await rig.start({})
    socket_offer = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-key": "x"}
    zipped = {"content": gzip.compress(b"{}"), "headers": {"content-encoding": "gzip"}}
    for method, path, options, status, words in [
        ("POST", "/v1/completions", zipped, 415, "Content-Encoding 'gzip'"),
        ("GET", "/v1/responses", {"headers": socket_offer}, 426, "WebSockets"),
        ("POST", "/chat/completions", {}, 404, "add /v1"),
        ("POST", "/v1/v1/messages", {}, 404, "take /v1 off"),
        ("POST", "/v1/models", {}, 405, "only GET"),
    ]:
        reply = await rig.client.request(method, path, **options)
        assert (reply.status_code, words in reply.text) == (status, True), reply.text
    assert (await rig.client.get("/v1/completions")).headers["allow"] == "POST"
    assert "POST" in (await rig.client.options("/v1/completions")).headers["allow"]
    assert not rig.requests


@pytest.mark.parametrize(
    ("start", "words"), [(b"\x16\x03\x01\x02\x00", b"TLS"), (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"HTTP/2")]
)
async def test_another_protocol_is_named(rig, start, words):
    await rig.start({})
    assert b"does not speak " + words in await raw(rig, start)
