"""Bad requests get a quick refusal in the calling API's shape, and never reach an engine."""

import json
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.support.client import CHAT, COMPLETIONS, MESSAGES, RESPONSES, request_body
from tests.support.waiting import PATIENCE_SECONDS, eventually


def assert_refused(reply, path, status):
    assert reply.status == status, reply
    document = reply.documents[0]
    assert document["error"]["message"]
    assert document["error"]["type"]
    assert (document.get("type") == "error") == (path == MESSAGES)
    assert reply.headers["x-request-id"]


def connect(coordinator):
    address = urlsplit(coordinator.url)
    return socket.create_connection((address.hostname, address.port), timeout=10)


def status_after(coordinator, sent):
    with connect(coordinator) as connection:
        connection.sendall(sent)
        return int(connection.recv(65536).split()[1])


def test_malformed_bodies_and_unknown_models_are_refused(serve, vllm, model):
    engine = vllm()
    coordinator = serve(engine)
    deep = b'{"model":"%s","prompt":"x","a":%s}' % (model.encode(), b"[" * 100_000 + b"]" * 100_000)
    for path in (COMPLETIONS, CHAT, RESPONSES, MESSAGES):
        for raw in (b"", b'{"model": ', b"[1]", b'"text"', b'{"model":"\xff"}', b"{} {}", deep):
            assert_refused(coordinator.post(path, raw), path, 400)
        assert_refused(coordinator.post(path, request_body(path, "absent\nline", "Hello")), path, 404)
    assert not engine.requests
    assert "absent" not in coordinator.admin.get("/metrics").text, "a client must not be able to mint labels"
    assert "\nline" not in coordinator.log()


def test_only_nesting_counts_towards_the_depth_limit(serve, vllm, model):
    coordinator = serve(vllm())
    body = request_body(COMPLETIONS, model, '"' + "[{" * 500)
    assert coordinator.post(COMPLETIONS, body | {"a": json.loads("[" * 100 + "]" * 100)}).status == 200
    assert coordinator.post(COMPLETIONS, body | {"a": json.loads("[" * 200 + "]" * 200)}).status == 400
    overwritten = b'{"a":%b,"a":1,"prompt":"Hello"}' % (b"[" * 200 + b"]" * 200)
    assert coordinator.post(COMPLETIONS, overwritten).status == 400


def test_bodies_of_the_wrong_shape_get_a_4xx(serve, vllm, model):
    engine = vllm()
    coordinator = serve(engine)
    engine.max_model_len = 0  # It refuses whatever we pass on.
    for path, fields in [
        (CHAT, {}),
        (COMPLETIONS, {"model": 7, "prompt": "Hello"}),
        (CHAT, {"messages": "Hello"}),
        (CHAT, {"messages": [7, {"role": None}]}),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}], "tools": 3}),
        (COMPLETIONS, {"prompt": [-1, 2**70]}),
        (COMPLETIONS, {"prompt": []}),
        (COMPLETIONS, {"prompt": "\ud800", "cache_salt": 3}),
        (COMPLETIONS, {"prompt": "Hello", "max_tokens": 10**30}),
    ]:
        assert coordinator.post(path, {"model": model} | fields).status == 400, fields


def test_a_body_over_the_limit_is_refused_before_it_is_sent(serve, vllm):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % ((64 << 20) + 1)
    assert status_after(serve(vllm()), head) == 413


def test_limits_on_size_and_slowness_give_a_quick_refusal(serve, vllm, model):
    engine = vllm()
    coordinator = serve(engine, listen={"max_body_bytes": 1000})
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"
    assert_refused(coordinator.post(MESSAGES, request_body(MESSAGES, model, "x" * 1000)), MESSAGES, 413)
    chunks = (b"200\r\n" + b" " * 512 + b"\r\n") * 3
    assert status_after(coordinator, head + b"Transfer-Encoding: chunked\r\n\r\n" + chunks) == 413
    assert status_after(coordinator, head + b"X-Long: " + b"x" * 70_000) == 431
    assert status_after(coordinator, b"nonsense\r\n\r\n") == 400

    serve(engine, listen={"upload_timeout_seconds": PATIENCE_SECONDS})
    assert status_after(coordinator, head + b"Content-Length: 100\r\n\r\n{") == 408
    assert status_after(coordinator, head) == 408
    assert not engine.requests


def test_the_engines_administrative_routes_are_not_exposed(serve, vllm, model):
    engine = vllm()
    coordinator = serve(engine)
    paths = ["/reset_prefix_cache", "/flush_cache", "/abort_request", "/start_profile", "/v1/load_lora_adapter"]
    for path in [*paths, "/v1/embeddings/../../reset_prefix_cache", "/v1/metaserver"]:
        assert coordinator.post(path, {"model": model}).status == 404
    assert not set(paths) & set(engine.probes)


def test_an_engine_that_is_down_gives_503_and_joins_when_it_is_up(serve, vllm, model):
    engine = vllm(start=False, dp_size=2)
    coordinator = serve(engine, wait=False)
    eventually(lambda: coordinator.post(CHAT, request_body(CHAT, model, "Hello")).status == 503)
    eventually(lambda: coordinator.post(MESSAGES, request_body(MESSAGES, model, "Hello")).status == 503)
    assert_refused(coordinator.post(MESSAGES, request_body(MESSAGES, model, "Hello")), MESSAGES, 503)
    assert coordinator.probe("/livez") == 200
    coordinator.wait_serving(engine.start())
    assert coordinator.post(CHAT, request_body(CHAT, model, "Hello")).status == 200


@pytest.mark.parametrize("command", ["check", "serve"])
def test_a_wrong_config_names_file_line_and_key(tmp_path, command):
    file = tmp_path / "fleet.yaml"
    file.write_text("models:\n  - name: m\n    instances:\n      - url: http://127.0.0.1:1\n        dp-size: 2\n")
    arguments = [sys.executable, "-m", "coordinator", command, "--config", file]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "fleet.yaml:5" in result.stderr
    assert "dp-size" in result.stderr
    assert "Traceback" not in result.stderr
