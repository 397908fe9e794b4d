"""The picker as a gateway other than Envoy may call it: waiting for each answer, or closing its half early."""

import json
import queue
from types import SimpleNamespace

import grpc
import pytest

from coordinator.demo.launch import free_ports
from coordinator.ext_proc import schema
from coordinator.ext_proc.server import SERVICE
from tests.support.serving import Coordinator, model_of
from tests.support.vllm import Vllm
from tests.support.waiting import eventually

USAGE = {"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 4}
REPLY = json.dumps({"choices": [{"index": 0, "text": "a", "finish_reason": "length"}], "usage": USAGE}).encode()
EVENT = b'data: {"choices":[{"index":0,"text":"a","finish_reason":"length"}]}\n\n'


@pytest.fixture(scope="module")
def running(smol_tokenizer):
    port = free_ports()
    with (
        Vllm(smol_tokenizer, dp_size=2) as engine,
        Coordinator(picker={"port": port}, listen={"processes": 1}, models=[model_of(engine)]) as coordinator,
        grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        coordinator.wait_serving(engine)
        process = channel.stream_stream(
            f"/{SERVICE}/Process", schema.ProcessingRequest.SerializeToString, schema.ProcessingResponse.FromString
        )
        yield SimpleNamespace(coordinator=coordinator, engine=engine, process=process)


@pytest.fixture
def picker(running):
    yield running
    coordinator = running.coordinator
    eventually(lambda: coordinator.metric("open_requests") + coordinator.metric("rank_in_flight") == 0, 15)
    assert "Traceback" not in coordinator.log()


def head(phase, headers):
    listed = [{"key": name.encode(), "raw_value": value.encode()} for name, value in headers.items()]
    return schema.ProcessingRequest(**{phase: {"headers": {"headers": listed}}})


def piece(phase, body, is_last=True):
    return schema.ProcessingRequest(**{phase: {"body": body, "end_of_stream": is_last}})


def request(**fields):
    body = json.dumps({"model": "model", "prompt": [1, 2, 3], **fields}).encode()
    return [head("request_headers", {":method": "POST", ":path": "/v1/completions"}), piece("request_body", body)]


def set_by(answer):
    return {each.header.key: each.header.raw_value for each in answer.response.header_mutation.set_headers}


def answered_head(picker, status, content_type, **fields):
    """A call in which the reply's headers have been answered, though none of its body has been sent."""
    outbox = queue.SimpleQueue()
    answers = picker.process(iter(outbox.get, None), timeout=20)
    for message in request(**fields):
        outbox.put(message)
    assert next(answers).HasField("request_headers") and next(answers).HasField("request_body")
    outbox.put(head("response_headers", {":status": status, "content-type": content_type}))
    changed = set_by(next(answers).response_headers)
    assert changed[b"x-kv-instance"] == picker.engine.id.encode() and b":status" not in changed
    return outbox, answers


def test_a_caller_that_closes_its_half_after_the_request_gets_the_destination(picker):
    sent = request()
    headers, body = picker.process(iter(sent), timeout=20)
    assert set_by(headers.request_headers)[b"x-gateway-destination-endpoint"] == picker.engine.id.encode()
    assert body.request_body.response.body_mutation.streamed_response == sent[1].request_body


@pytest.mark.parametrize(
    ("status", "content_type", "pieces"),
    [
        ("200", "text/event-stream", [EVENT, b"data: [DONE]\n\n"]),
        ("200", "application/json", [REPLY]),
        ("400", "application/json", [b'{"error": {"message": "no"}}']),
    ],
)
def test_a_gateway_may_wait_for_each_answer(picker, status, content_type, pieces):
    outbox, answers = answered_head(picker, status, content_type, stream=len(pieces) > 1)
    for each in pieces:
        outbox.put(sent := piece("response_body", each, is_last=each is pieces[-1]))
        assert next(answers).response_body.response.body_mutation.streamed_response == sent.response_body
    outbox.put(None)
    assert not list(answers)


def test_a_reply_that_fails_after_its_status_was_given_is_broken_off(picker):
    outbox, answers = answered_head(picker, "200", "application/json")
    (open_request,) = picker.coordinator.admin.get("/requests?open=true").json()["requests"]
    assert picker.coordinator.admin.delete(f"/requests/{open_request['request_id']}").is_success
    with pytest.raises(grpc.RpcError, match="broke off"):
        next(answers)
    outbox.put(None)
