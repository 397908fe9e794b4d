"""Discovery over real sockets, against recorded vLLM replies and others shaped as each release documents."""

import asyncio
import json
import ssl

import pytest
import trustme
from aiohttp import web
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from coordinator.demo.launch import free_ports
from engine_adapters.discovery import models
from engine_adapters.discovery.addresses import Endpoint
from engine_adapters.discovery.client import EngineClient, EngineError
from engine_adapters.discovery.facts import EngineFacts, Publisher
from engine_adapters.discovery.load import RankReading, samples
from engine_adapters.engines import ENGINES


@pytest.fixture
def recorded(vectors):
    exchanges = json.loads((vectors / "vllm_http.json").read_text()).values()
    return {e["request"]["path"].partition("?")[0]: e["body"] for e in exchanges if e["request"]["method"] == "GET"}


@pytest.fixture
async def engine():
    """engine(replies) serves a body, or a status, for each path, and returns a client."""
    closers = []

    async def start(replies, key=None, tls=None, asked=None, **options):
        async def answer(request):
            if asked is not None:
                asked.append(request.path)
            reply = replies.get(request.path, 404)
            if key and request.headers.get("authorization") != f"Bearer {key}":
                reply = 401
            if reply == "hang":
                await asyncio.sleep(60)
            if isinstance(reply, int):
                return web.Response(status=reply)
            return web.Response(text=reply if isinstance(reply, str) else json.dumps(reply))

        runner, port = web.ServerRunner(web.Server(answer, handler_cancellation=True)), free_ports()
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
        client = EngineClient(f"{'https' if tls else 'http'}://127.0.0.1:{port}", **{"timeout_seconds": 30} | options)
        closers.extend([client.close, runner.cleanup])
        return client

    yield start
    for close in closers:
        await close()


def card(owner, **more):
    return {"data": [{"id": "m", "owned_by": owner, "root": "/weights"} | more]}


@pytest.mark.parametrize("dev_mode", [True, False])
async def test_a_real_vllm_tells_everything(engine, recorded, dev_mode):
    facts = await (await engine(recorded | ({} if dev_mode else {"/server_info": 404}))).discover()
    assert (facts.engine, facts.version, facts.served_names, facts.adapters) == ("vllm", "0.32.0", ("smol",), ())
    assert (facts.tokenizer, facts.max_model_len) == ("HuggingFaceTB/SmolLM2-135M-Instruct", 1024)
    assert (facts.ranks, facts.block_size, facts.capacity_tokens, facts.prefix_caching) == ((0, 1), 32, 1536, True)
    assert facts.publishers[1] == Publisher(Endpoint("127.0.0.1", 18121), Endpoint("127.0.0.1", 18221))
    assert (facts.origins["publishers"], facts.role, facts.hybrid) == ("/kv_event_sources", None, None)


async def test_an_older_vllm_tells_its_ports_only_in_dev_mode(engine, recorded):
    older = recorded | {"/kv_event_sources": 404}
    older["/metrics"] = older["/metrics"].replace("kv_cache_size_tokens", "other")
    facts = await (await engine(older)).discover()
    assert (facts.publishers[1].events.port, facts.capacity_tokens) == (18121, 1536)
    assert (await (await engine(older | {"/server_info": 404})).discover()).publishers is None


async def test_events_that_are_off_differ_from_events_that_are_not_told(engine, recorded):
    assert (await (await engine(recorded | {"/kv_event_sources": {}})).discover()).publishers == {}


@pytest.mark.parametrize(
    ("transfer", "expected"),
    [
        ({"kv_connector": "NixlConnector", "kv_role": "kv_both"}, ("nixl", None)),
        ({"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_consumer"}, ("ascend_pull", "decode")),
        ({"kv_connector": "NixlPullConnector", "kv_role": "kv_producer"}, ("nixl", "prefill")),
        ({"kv_connector": "MooncakeHybridConnector", "kv_role": "kv_producer"}, ("ascend_pull", "prefill")),
        ({"kv_connector": "MooncakeConnectorV2", "kv_role": "kv_consumer"}, ("ascend_pull", "decode")),
        ({"kv_connector": "OffloadingConnector", "kv_role": "kv_producer"}, (None, None)),
        (
            {
                "kv_connector": "MultiConnector",
                "kv_connector_extra_config": {
                    "connectors": [{"kv_connector": "MooncakeLayerwiseConnector", "kv_role": "kv_producer"}]
                },
            },
            ("ascend_layerwise", "prefill"),
        ),
    ],
)
async def test_the_connector_gives_the_hand_off_and_the_role(engine, transfer, expected):
    replies = {"/v1/models": card("vllm"), "/server_info": {"vllm_config": {"kv_transfer_config": transfer}}}
    facts = await (await engine(replies)).discover()
    assert (facts.handoff, facts.role) == expected


@pytest.mark.parametrize(
    ("owner", "info", "order"),
    [
        ("vllm", {"vllm_config": {"scheduler_config": {"policy": "priority"}}}, "lower_first"),
        ("vllm", {"vllm_config": {"scheduler_config": {"policy": "fcfs"}}}, "none"),
        ("sglang", {"enable_priority_scheduling": False, "schedule_low_priority_values_first": True}, "none"),
        ("sglang", {"enable_priority_scheduling": True, "schedule_low_priority_values_first": False}, "higher_first"),
        ("sglang", {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}, "lower_first"),
    ],
)
async def test_whether_it_schedules_by_priority(engine, owner, info, order):
    facts = await (await engine({"/v1/models": card(owner), "/server_info": info})).discover()
    assert facts.priority_order == order


async def test_sglang_with_dp_attention_across_hosts(engine):
    events = {"endpoint_host": "*", "endpoint_port_base": 5557, "replay_endpoint_port_base": 6667, "block_size": 128}
    info = {
        "version": "1.0.1",
        "dp_size": 2,
        "attn_dp_size": 8,
        "kv_events": events,
        "nnodes": 2,
        "disaggregation_mode": "prefill",
        "disaggregation_bootstrap_port": 9001,
        "reasoning_parser": "deepseek-v4",
        "tokenizer_path": "/tokenizer",
        "max_total_num_tokens": 9000,
        "max_running_requests": 1024,
        "chunked_prefill_size": 2048,
        "internal_states": [{"effective_max_running_requests_per_dp": 64}],
    }
    facts = await (await engine({"/v1/models": card("sglang"), "/server_info": info})).discover()
    assert (facts.max_running, facts.step_tokens) == (64, 2048)
    assert (facts.engine, facts.ranks, facts.block_size, facts.capacity_tokens) == (
        "sglang",
        tuple(range(16)),
        128,
        9000,
    )
    assert (facts.role, facts.bootstrap_port, facts.output_parsers, facts.tokenizer) == (
        "prefill",
        9001,
        True,
        "/tokenizer",
    )
    assert facts.publishers[3] == Publisher(Endpoint("*", 5560), Endpoint("*", 6670))
    assert facts.warnings == ["its ranks span several hosts; name them in kv_events.ranks"]


async def test_an_old_sglang_is_known_by_its_launch_arguments(engine):
    launch = json.dumps({"publisher": "zmq", "endpoint": "tcp://*:7000"})
    info = {"model_path": "org/m", "page_size": 64, "dp_size": 2, "kv_events_config": launch}
    facts = await (await engine({"/get_server_info": info})).discover()
    assert (facts.engine, facts.served_names, facts.tokenizer, facts.block_size) == ("sglang", ("org/m",), "org/m", 64)
    assert facts.publishers[1] == Publisher(Endpoint("*", 7001))


async def test_our_worker_tells_its_role_and_adapters_are_not_models(engine):
    info = {"role": "decode", "handoff": "nixl", "group": "g", "tokenizer": "/t", "started": 5.0}
    cards = {"data": [{"id": "lora", "parent": "m", "root": "/lora"}, *card("npu_worker")["data"]]}
    facts = await (await engine({"/v1/models": cards, "/worker_info": info})).discover()
    assert {name: getattr(facts, name) for name in info} == info
    assert (facts.engine, facts.served_names, facts.adapters) == ("npu_worker", ("m",), ("lora",))


async def test_an_engine_with_only_health_tells_nothing(engine):
    client = await engine({"/health": ""})
    await client.check_health()
    assert await client.discover() == EngineFacts()
    assert await client.tokenize({"prompt": "x"}) is None


async def test_a_route_that_fails_is_not_taken_for_one_that_is_absent(engine, recorded):
    assert (await (await engine(recorded | {"/metrics": 500})).discover()).unanswered == ["/metrics"]


async def test_failures_are_told_apart(engine):
    closed = EngineClient(f"http://127.0.0.1:{free_ports()}")
    slow, sick = await engine({"/health": "hang"}, timeout_seconds=0.2), await engine({"/health": 503})
    for client, failure in ((closed, "refused"), (slow, "slow"), (sick, "failed")):
        with pytest.raises(EngineError) as raised:
            await client.check_health()
        assert raised.value.failure == failure


@pytest.mark.parametrize(("version", "quiet"), [("0.5.23", "/ready"), ("0.5.19", "/v1/models")])
async def test_an_idle_sglang_is_not_made_to_generate_but_a_busy_or_doubtful_one_is_probed(engine, version, quiet):
    replies = {"/v1/models": card("sglang"), "/server_info": {"version": version}, "/health": "", "/ready": ""}
    client = await engine(replies, asked=(asked := []))
    await client.check_health()
    await client.discover()

    async def probe(running):
        replies["/v1/loads"] = {"loads": [{"dp_rank": 0, "num_running_reqs": running}]}
        await client.read_load("/v1/loads")
        asked.clear()
        await client.check_health()
        return list(asked)

    assert [await probe(running) for running in (0, 0, 2, 0)] == [[quiet], [quiet], ["/health"], [quiet]]
    healthy = dict(replies)
    replies |= {quiet: 503, "/health": 503}
    with pytest.raises(EngineError, match="/health answered 503"):
        await probe(0)
    replies |= healthy
    assert [await probe(0), await probe(0)] == [["/health"], [quiet]]


async def test_an_sglang_whose_load_is_unknown_is_not_taken_for_idle(engine):
    replies = {"/v1/models": card("sglang"), "/server_info": {"version": "0.5.23"}, "/health": "", "/ready": ""}
    client = await engine(replies, asked=(asked := []))
    await client.check_health()
    await client.discover()
    await client.check_health()
    assert asked[-1] == "/health"

    replies["/v1/loads"] = {"loads": [{"dp_rank": 0, "num_running_reqs": 0}]}
    await client.read_load("/v1/loads")
    replies |= {"/v1/loads": 500, "/health": 503}
    with pytest.raises(EngineError):
        await client.read_load("/v1/loads")
    with pytest.raises(EngineError, match="/health answered 503"):
        await client.check_health()


async def test_the_key_and_the_ca_file_are_used_and_their_absence_is_named(engine, recorded, tmp_path, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{free_ports()}")
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(ca_file := str(tmp_path / "ca.pem"))
    assert (await (await engine(recorded, "k", tls, api_key="k", ca_file=ca_file)).discover()).version == "0.32.0"
    assert "api_key" in (await (await engine(recorded, "k", tls, ca_file=ca_file)).discover()).warnings[0]
    with pytest.raises(EngineError, match="set ca_file"):
        await (await engine(recorded, tls=tls)).check_health()


async def test_new_adapters_are_noticed(engine):
    client = await engine(replies := {"/v1/models": card("vllm")})
    facts = await client.discover()
    assert not await client.may_have_changed(facts)
    replies["/v1/models"]["data"].append({"id": "lora", "parent": "m"})
    assert await client.may_have_changed(facts)


def test_load_comes_from_the_right_lines(recorded):
    reading = ENGINES["vllm"].read_load(
        "/metrics", recorded["/metrics"].encode() + b"process_start_time_seconds 1.5e9\n"
    )
    assert reading.ranks == {0: RankReading(0, 0, 0.0), 1: RankReading(1, 0, 0.04255319148936165)}
    assert (reading.tokens_total, reading.started) == (8409 + 4404 + 143 + 248, 1.5e9)


def test_a_sleeping_rank_is_told_from_those_that_are_awake():
    states = {0: (1, 0, 0), 1: (0, 1, 0), 2: (0, 0, 0)}
    page = "".join(
        f'vllm:engine_sleep_state{{engine="{rank}",model_name="m",sleep_state="{name}"}} {value}.0\n'
        for rank, values in states.items()
        for name, value in zip(("awake", "weights_offloaded", "discard_all"), values, strict=True)
    )
    assert ENGINES["vllm"].read_load("/metrics", page.encode()).asleep == {1, 2}


def test_sglangs_tensor_parallel_workers_are_not_added_up():
    page = b"".join(b'sglang:num_running_reqs{model_name="a} b",dp_rank="1",tp_rank="%d"} 3 17\n' % n for n in range(4))
    read_load = ENGINES["sglang"].read_load
    assert read_load("/metrics", page + b'sglang:token_usage{dp_rank="1"} NaN').ranks == {1: RankReading(3, 0, None)}
    loads = {"loads": [{"dp_rank": 1, "num_running_reqs": 3, "num_waiting_reqs": 2, "token_usage": 0.5}]}
    assert read_load("/v1/loads", json.dumps(loads).encode()).ranks == {1: RankReading(3, 2, 0.5)}


def test_sglang_shows_progress_in_a_prefill_that_outlasts_its_health_probes(vectors):
    recorded = map(json.loads, (vectors / "sglang_replies.jsonl").read_bytes().splitlines())
    body = json.loads(next(each["reply"] for each in recorded if each["path"] == "/v1/loads"))
    [first] = body["loads"]

    def progress(*loads):
        return ENGINES["sglang"].read_load("/v1/loads", json.dumps(body | {"loads": loads}).encode()).tokens_total

    assert progress(first) > 0
    assert progress(first, first | {"dp_rank": 1, "total_prefill_uncached_tokens": 512}) == progress(first) + 512
    assert progress({"dp_rank": 0, "num_running_reqs": 1}) is None


KEYS = st.sampled_from(
    [
        *("data", "id", "parent", "owned_by", "vllm_config", "parallel_config", "data_parallel_size", "kv_events"),
        *("kv_events_config", "endpoint", "0", "role", "dp_size", "dp_rank", "endpoint_port_base"),
        *("loads", "handoff", "kv_transfer_config", "cache_config", "block_size"),
    ]
)
LEAVES = st.sampled_from([None, True, 0, -1, 2, 1e300, 10**400, "", "x", "tcp://*:1", "{", "\ud800"])
DOCUMENTS = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=12
)


@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
@given(DOCUMENTS)
def test_a_reply_of_any_shape_gives_usable_facts_or_none(document):
    body = json.dumps(document).encode()
    for adapter in ENGINES.values():
        facts = EngineFacts()
        models.read_models(facts, body)
        adapter.read_facts(facts, dict.fromkeys(adapter.discovery_routes, body))
        assert facts.block_size is None or facts.block_size > 0
        assert facts.ranks is None or 0 < len(facts.ranks) <= 4096


@pytest.mark.parametrize(
    ("labels", "lines", "most"), [(b"a" * 900_000, 1, 1), (b'engine="0"', 1_000_000, 20_000)], ids=["long", "many"]
)
def test_a_huge_metrics_page_is_parsed_only_in_part(labels, lines, most):
    """Tried from each of its letters, the long label would outlast the test's time limit."""
    assert 0 < len(list(samples(b"running{%b} 1\n" % labels * lines, b"running"))) <= most


async def test_endless_names_are_cut_and_a_huge_document_is_not_parsed(engine):
    cards = [{"id": f"{number:01000}", "parent": "m"} for number in range(5000)] + [{"id": "m"}]
    version = '{"version": "0.32.0", "x": [%s[]]}' % ("[]," * 1_000_000)
    facts = await (await engine({"/v1/models": json.dumps({"data": cards}), "/version": version})).discover()
    assert (facts.served_names, len(facts.adapters), facts.version) == (("m",), 1048, None)
    assert facts.warnings == ["it lists 5001 models and adapters; only the first 1049 are known"]


def test_another_coordinator_is_named_as_one():
    models.read_models(facts := EngineFacts(), b'{"data": [{"id": "m", "owned_by": "kv-coordinator"}]}')
    assert "a coordinator, not an engine" in facts.warnings[0]
