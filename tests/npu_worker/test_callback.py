import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_network

import pytest

from coordinator.demo.launch import free_ports, local_url
from engine_adapters.npu_worker.api.callback import Callback
from engine_adapters.npu_worker.engine import InvalidRequest
from tests.npu_worker.driving import FOR_PUSH, Worker
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def decode(smol_tokenizer):
    with Worker.timed(smol_tokenizer, "--role", "decode", "--handoff", "push", "--kv-lease-seconds", 800) as worker:
        yield worker


@pytest.fixture
def router():
    """Records callbacks, and answers with whatever status `router.answer(body)` returns."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.calls.append((self.path, body["request_id"]))
            self.send_response(server.answer(body))
            self.send_header("location", "/elsewhere")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", free_ports()), Handler) as server:
        server.calls, server.params = [], FOR_PUSH | {"metaserver": f"{local_url(server.server_port)}/any/path?x=1"}
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def test_the_layerwise_flow(smol_tokenizer, decode, router):
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    asks = [("/v1/completions", {"prompt": "one two three four five"}), ("/v1/chat/completions", chat)]
    with Worker.timed(smol_tokenizer, "--role", "prefill") as prefill:
        for path, body in asks:
            router.answer = lambda params, path=path, body=body: (
                prefill.post(path, max_tokens=1, min_tokens=1, kv_transfer_params=params, **body).status_code
            )
            received = decode.metric("vllm:external_prefix_cache_hits_total")
            reply = decode.complete(
                path, {"x-request-id": "ID"}, max_tokens=3, kv_transfer_params=router.params, **body
            )
            assert decode.metric("vllm:external_prefix_cache_hits_total") == received + reply["usage"]["prompt_tokens"]
        eventually(prefill.idle)
    assert router.calls == [("/any/path?x=1", "cmpl-ID-0"), ("/any/path?x=1", "chatcmpl-ID")]
    assert decode.http.get("/worker_info").json()["handoff"] == "ascend_layerwise"


@pytest.mark.parametrize("status", [307, 500])
def test_a_callback_that_is_not_taken_means_computing_the_prompt_here(decode, router, status):
    router.answer = lambda _: status
    assert decode.complete(prompt="a", max_tokens=3, kv_transfer_params=router.params)["usage"]["total_tokens"] == 4
    assert len(router.calls) == 1


def test_a_client_that_leaves_while_kv_is_awaited_frees_the_blocks(decode, router):
    router.answer = lambda _: 200
    body = {"prompt": "a", "stream": True, "kv_transfer_params": router.params}
    with decode.http.stream("POST", "/v1/completions", json=body):
        eventually(lambda: router.calls)
        assert not decode.idle()
    eventually(decode.idle)


async def test_a_callback_goes_only_to_the_sender_or_a_trusted_network(router):
    url, remote_sender = router.params["metaserver"], "192.0.2.1"
    await Callback.checked(url, "::ffff:127.0.0.1", [], "id")
    await Callback.checked(url.replace("127.0.0.1", "localhost"), "::1", [], "id")
    await Callback.checked(url, remote_sender, [ip_network("127.0.0.0/8")], "id")
    for sender in (remote_sender, None):
        with pytest.raises(InvalidRequest, match="--callback-network"):
            await Callback.checked(url, sender, [ip_network("192.0.2.0/24")], "id")
    for bad in (url.replace("http", "ftp"), "http://", "http://[", 5):
        with pytest.raises(InvalidRequest, match="URL"):
            await Callback.checked(bad, "127.0.0.1", [], "id")
    assert not router.calls
