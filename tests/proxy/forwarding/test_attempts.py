"""What a client is told after an attempt has failed, and how forms are read."""

import pytest

from coordinator.core.placement import Refusal
from coordinator.ipc.conductor import Place, Refused
from tests.proxy.wire import END, STREAM_HEAD, chunk, completion, events_of, stream, token, whole

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "max_tokens": 200}
CHAT_TOKEN = chunk(b'data: {"id":"c","choices":[{"index":0,"delta":{"content":"a"},"finish_reason":null}]}\n\n')
PREFILLED = whole(completion("a", "length") | {"kv_transfer_params": {"remote_engine_id": "p"}})


@pytest.mark.parametrize(("cause", "status"), [("queue_full", 429), ("queue_timeout", 503)])
async def test_a_retry_that_the_queue_refuses_reports_the_refusal(rig, monkeypatch, cause, status):
    await rig.start()
    rig.scripts = [[None]]
    receive = rig.conductor.receive

    def refuse_retries(link, message):
        if isinstance(message, Place) and rig.requests:
            link.send(Refused(message.ticket, Refusal(cause, 7)))
        else:
            receive(link, message)

    monkeypatch.setattr(rig.conductor, "receive", refuse_retries)
    reply = await rig.client.post("/v1/completions", json={"prompt": "Hi"})
    assert (reply.status_code, reply.json()["error"]["code"], reply.headers["retry-after"]) == (status, cause, "7")


async def test_a_split_reply_is_continued_as_a_chat_if_its_decode_instance_parses_output(rig):
    await rig.start({"role": "prefill"}, {"role": "decode", "output_parsers": True})
    rig.scripts = [PREFILLED, [STREAM_HEAD, CHAT_TOKEN, None], PREFILLED, stream("")]
    await rig.client.post("/v1/chat/completions", json=CHAT)
    assert rig.requests[-1]["messages"][-1] == {"role": "assistant", "content": "a"}


async def test_a_split_reply_is_continued_within_its_decode_instances_context(rig):
    await rig.start({"role": "prefill", "output_parsers": True}, {"role": "decode", "max_model_len": 100})
    rig.scripts = [PREFILLED, [STREAM_HEAD, CHAT_TOKEN, None], PREFILLED, stream("b")]
    reply = await rig.client.post("/v1/chat/completions", json=CHAT)
    assert "error" not in events_of(reply)[-1]
    assert len(rig.requests[-1]["prompt"]) + rig.requests[-1]["max_tokens"] == 100


@pytest.mark.parametrize(("value", "streamed"), [("false", False), ("0", False), ("True", True), (None, False)])
async def test_a_form_is_streamed_only_if_it_says_so(rig, value, streamed):
    await rig.start({})
    rig.scripts = [[STREAM_HEAD, token("a", "stop"), END]]
    form = {"model": "m"} | ({} if value is None else {"stream": value})
    reply = await rig.client.post("/v1/audio/transcriptions", data=form, files={"file": ("stream", b"true")})
    assert reply.status_code == 200
    rig.proxy.requests.reporter.flush()
    assert (rig.proxy.metrics.of("m").first_token._sum.get() > 0) == streamed
