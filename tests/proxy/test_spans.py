"""Spans as a collector receives them."""

import asyncio
import logging

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from coordinator.telemetry.spans import open_spans
from tests.proxy.wire import completion, whole

TRACE_ID, PARENT_ID = "ab" * 16, "cd" * 8
TRACED = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01"}
USAGE = {"prompt_tokens": 40, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 16}}


@pytest.fixture
async def collector():
    """Its URL, and the batches that it has received."""
    received = []

    async def export(request):
        received.extend(ExportTraceServiceRequest.FromString(await request.read()).resource_spans)
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", export)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}", received
    await runner.cleanup()


def attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


@pytest.mark.parametrize("by_variables", [False, True])
async def test_a_retried_request_has_a_span_for_each_phase_and_attempt(rig, collector, monkeypatch, by_variables):
    url, received = collector
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    if by_variables:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("OTEL_SERVICE_NAME", "router")
    await rig.start(api_keys=[{"name": "search", "key": "k"}], telemetry={} if by_variables else {"otlp_endpoint": url})
    rig.scripts = [[None], whole(completion("a", "stop") | {"usage": USAGE})]
    await rig.client.post("/v1/completions", json={"prompt": "Hello"}, headers=TRACED | {"x-api-key": "k"})

    def spans(parent_id):
        every = (span for batch in received for scope in batch.scope_spans for span in scope.spans)
        return sorted((s for s in every if s.parent_span_id == parent_id), key=lambda s: s.start_time_unix_nano)

    await rig.until(lambda: spans(bytes.fromhex(PARENT_ID)))
    await asyncio.to_thread(rig.proxy.requests._spans.close)
    (request,) = spans(bytes.fromhex(PARENT_ID))
    inner = spans(request.span_id)
    assert [span.name for span in inner] == ["tokenizing", "queued", "attempt", "queued", "attempt"]
    starts, ends = zip(*((span.start_time_unix_nano, span.end_time_unix_nano) for span in inner), strict=True)
    assert (*starts, request.end_time_unix_nano) == (request.start_time_unix_nano, *ends)
    failed, served = inner[2], inner[4]
    assert [[span.name for span in spans(each.span_id)] for each in (failed, served)] == [
        ["prefill"],
        ["prefill", "decode"],
    ]
    assert failed.status.code == failed.status.STATUS_CODE_ERROR and not served.status.code
    assert {attributes(each)["kv.instance"] for each in (failed, served)} == {"a", "b"}
    expected = {
        "kv.team": "search",
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": "m",
        "gen_ai.usage.input_tokens": 40,
        "gen_ai.usage.cache_read.input_tokens": 16,
        "gen_ai.usage.output_tokens": 7,
    }
    assert attributes(request).items() >= expected.items()
    assert attributes(received[0].resource)["service.name"] == ("router" if by_variables else "kv-coordinator")
    assert f"traceparent: 00-{TRACE_ID}-{request.span_id.hex()}-01".encode() in rig.heads[-1]
    assert rig.last_record().trace_id == TRACE_ID


async def test_the_log_line_has_the_callers_trace_id_and_the_usage_with_no_exporter(rig, caplog):
    await rig.start({})
    rig.scripts = [whole(completion("a", "stop") | {"usage": USAGE})]
    with caplog.at_level(logging.INFO):
        await rig.client.post("/v1/completions", json={"prompt": "Hello"}, headers=TRACED)
        rig.proxy.requests.reporter.flush()
    (fields,) = [line.fields for line in caplog.records if line.msg == "request"]
    assert (
        fields.items() >= {"trace_id": TRACE_ID, "prompt_tokens": 40, "cached_tokens": 16, "output_tokens": 7}.items()
    )


@pytest.mark.parametrize(
    "variable",
    [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}, {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}],
)
def test_standard_variables_turn_it_off(variable):
    assert open_spans(None, {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"} | variable) is None
