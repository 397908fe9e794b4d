"""What one client can do to the others, tried through the ports of a `serve` with one front end and few open files."""

import contextlib
import json
import socket
import uuid
from urllib.parse import urlsplit

import httpx
import pytest

from coordinator.demo.launch import free_ports, local_url
from tests.support.client import COMPLETIONS, RESPONSES, prose, request_body
from tests.support.serving import Coordinator, model_of
from tests.support.vllm import Vllm
from tests.support.waiting import eventually

OPEN_FILES = 256
ROUNDS = 5
KEYS = [{"name": name, "key": name, "cache_salt": f"{name}-salt"} for name in ("red", "blue")]
RED, BLUE = ({"x-api-key": name} for name in ("red", "blue"))
ORDINARY = request_body(COMPLETIONS, "model", "Hello")


@pytest.fixture(scope="module")
def engine(smol_tokenizer):
    with Vllm(smol_tokenizer) as engine:
        yield engine


@pytest.fixture(scope="module")
def settings(engine):
    sections = {"api_keys": KEYS, "admin": {"api_key": "admin-key"}, "listen": {"upload_timeout_seconds": 600}}
    return sections | {"models": [model_of(engine)]}


@pytest.fixture(scope="module")
def conductor_port():
    return free_ports()


@pytest.fixture(scope="module")
def coordinator(engine, settings, conductor_port):
    with Coordinator(open_files=OPEN_FILES, conductor={"port": conductor_port}, **settings) as coordinator:
        yield coordinator.wait_serving(engine)


def connect(url):
    address = urlsplit(url)
    return socket.create_connection((address.hostname, address.port), timeout=60)


@pytest.mark.parametrize(
    ("member", "code", "words"),
    [
        (b'"prompt":"hi","x":[%b]' % b",".join([b"[" * 100 + b"]" * 100] * 20_000), "json_too_large", "lists"),
        (b'"prompt":"hi","rid":[%b]' % b",".join([b'"a"'] * 1_000_000), "json_too_large", "strings"),
        (b'"prompt":"hi","rid":[%b]' % b",".join([b'"a"'] * 20_000), "batch_too_large", "max_batch_prompts"),
        (b'"prompt":[%b]' % b",".join([b'"a"'] * 25_000), "batch_too_large", "max_batch_prompts"),
    ],
    ids=["nested lists", "4 MB rid", "long rid", "tiny prompts"],
)
def test_a_body_that_is_costly_to_read_is_refused_with_the_limit(coordinator, engine, member, code, words):
    before = len(engine.requests)
    reply = coordinator.post(COMPLETIONS, b"{%b}" % member, RED)
    assert (reply.status, len(engine.requests)) == (413, before)
    assert reply.error["error"]["code"] == code and words in reply.error["error"]["message"]


def test_a_body_in_too_many_chunks_is_refused(coordinator):
    head = b"POST /v1/completions HTTP/1.1\r\nx-api-key: red\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n"
    body = json.dumps(ORDINARY).encode()
    with connect(coordinator.url) as client:
        client.sendall(head + b"%x\r\n%b\r\n" % (len(body), body) + b"1\r\n \r\n" * 270_000 + b"0\r\n\r\n")
        reply = client.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 413") and b"more than 262144 chunks" in reply


def tokenizing(coordinator):
    """How many requests are being tokenized, or wait for that."""
    records = coordinator.admin.get("/requests", params={"open": True}).json()["requests"]
    return sum(record["phase"] == "tokenizing" for record in records)


def send_batches(coordinator):
    """Returns when the last has arrived, and unless this process was held up, most still wait for the tokenizer."""
    text, names = prose(700), [uuid.uuid4().hex for _ in range(24)]
    refused_unread = ORDINARY | {"max_tokens": 0}
    bodies = [json.dumps(refused_unread | {"prompt": [f"{name} {n} {text}" for n in range(200)]}) for name in names]
    for name, body in zip(names, bodies, strict=True):
        coordinator.open(COMPLETIONS, body.encode(), RED | {"x-request-id": name})
    eventually(lambda: coordinator.probe(f"/requests/{names[-1]}") == 200)
    return names[-1]


def test_a_prompt_is_tokenized_ahead_of_batches_that_came_before_it(coordinator):
    def overtakes():
        send_batches(coordinator)
        reply = coordinator.post(COMPLETIONS, ORDINARY | {"prompt": prose(4000)}, BLUE)
        waiting = tokenizing(coordinator)
        coordinator.leave_all()
        assert (reply.status, reply.reason) == (200, "cold")
        return waiting

    assert any(overtakes() for _ in range(ROUNDS)), "it was always served after all of them"


def test_a_client_that_leaves_during_tokenizing_logs_no_traceback(coordinator):
    def leaves_in_time():
        last = send_batches(coordinator)
        coordinator.leave_all()
        record = eventually(lambda: (found := coordinator.admin.get(f"/requests/{last}").json())["status"] and found)
        return (record["status"], record["attempts"]) == (499, [])

    log_start = len(coordinator.log())
    assert any(leaves_in_time() for _ in range(ROUNDS))
    # The same thread tokenizes it, so by its end the job that was abandoned half done is over.
    assert coordinator.post(COMPLETIONS, ORDINARY | {"prompt": prose(4000)}, BLUE).status == 200
    assert "Traceback" not in coordinator.log()[log_start:]


@contextlib.contextmanager
def idle_connections(url):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(connect(url)) for _ in range(OPEN_FILES + 50)]


def test_idle_connections_keep_no_client_out_and_trip_no_engine(coordinator, engine):
    with idle_connections(coordinator.url):
        # So many at once need new connections to the engine.
        calls = [coordinator.open(COMPLETIONS, ORDINARY, RED) for _ in range(20)]
        assert [call.finish().status for call in calls] == [200] * 20
    assert (coordinator.state(engine), coordinator.warnings(engine)) == ("serving", [])


def test_idle_connections_to_the_admin_port_keep_no_front_end_from_restarting(coordinator):
    def is_served():
        with contextlib.suppress(ConnectionError):
            return coordinator.post(COMPLETIONS, ORDINARY, RED).status == 200
        return False

    (front_end,) = coordinator.children("coordinator.proxy")
    with idle_connections(coordinator.admin_url):
        # It is accepted after all of those.
        coordinator.probe("/livez")
        front_end.kill()
        eventually(lambda: not front_end.is_running())
        eventually(lambda: coordinator.children("coordinator.proxy"))
        eventually(is_served)


def test_the_conductors_port_demands_the_admin_key(coordinator, conductor_port):
    url = f"{local_url(conductor_port)}/workers"
    for headers, status in (({}, 401), ({"authorization": "Bearer admin-key"}, 200)):
        assert httpx.get(url, headers=headers, trust_env=False, timeout=60).status_code == status


def test_a_stored_response_is_its_tenants_alone_for_a_serve_that_never_saw_it(coordinator, engine, settings):
    question = request_body(RESPONSES, "model", "Hello")
    stored = [coordinator.post(RESPONSES, question | chosen, RED) for chosen in ({}, {"request_id": "a b/c"})]
    with Coordinator(**settings) as restarted:
        restarted.wait_serving(engine)
        for reply in stored:
            follow_up = question | {"previous_response_id": reply.documents[0]["id"]}
            assert [restarted.post(RESPONSES, follow_up, key).status for key in (BLUE, RED)] == [404, 200]
