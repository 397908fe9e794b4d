import json
import re
from pathlib import Path

import httpx
import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from coordinator.conductor.motor import api
from coordinator.conductor.motor.registry import Registry
from coordinator.conductor.motor.wire import MotorOptions
from coordinator.demo.launch import free_ports
from tests.conductor.rig import engine_ids, instance, prompt, until, wire_removed, wire_stored

ONE = prompt(1, 5)
IDS = engine_ids(ONE)
OK = {"status": "ok"}


class Motor:
    def __init__(self, conductor, **options):
        self.conductor = conductor
        self.registry = Registry(conductor.service.index, conductor.service.ingest, MotorOptions(**options))
        conductor.service.before_fleet_change = self.registry.yield_to
        transport = httpx.ASGITransport(api.create_app(self.registry, None))
        self.http = httpx.AsyncClient(transport=transport, base_url="http://conductor")

    async def post(self, path, body):
        response = await self.http.post(path, json=body)
        return response.status_code, response.json()

    async def register(self, name="w1", path="/register", **fields):
        body = {"instance_id": name, "type": "vLLM", "modelname": "qwen", "block_size": 4, "dp_rank": 0}
        return await self.post(path, body | fields)

    async def events(self, *events, name="w1", **fields):
        numbered = [{"event_id": number} | event for number, event in enumerate(events)]
        return await self.post("/events", {"instance_id": name, "events": numbered} | fields)

    async def query(self, tokens=ONE, **fields):
        return await self.post("/query", {"model": "qwen", "block_size": 4, "token_ids": tokens} | fields)

    async def ends(self, tokens=ONE, **fields):
        [instances] = (await self.query(tokens, **fields))[1].values()
        return {
            f"{name}/{rank}": (hit["npu_end"], hit["cpu_end"], hit["disk_end"])
            for name, each in instances.items()
            for rank, hit in each["DP"].items()
        }


@pytest.fixture
async def motor(conductors):
    made = Motor(await conductors())
    yield made
    made.registry.yield_to(set(made.registry.workers))


async def test_register_and_workers(motor):
    npu, replay = (f"tcp://127.0.0.1:{free_ports()}" for _ in range(2))
    fields = {"block_size": 128, "store_backend": "Mooncake", "medium_endpoints": {"npu": npu}, "tenant_id": "default"}
    assert await motor.register("vllm-prefill-1", replay_endpoint=replay, unknown=1, **fields) == (201, OK)
    assert await motor.register("vllm-prefill-1", **fields) == (201, OK)
    await motor.events(wire_stored(prompt(1, 12, 128), size=128), name="vllm-prefill-1")
    endpoint = {"medium_endpoints": {"npu": npu}, "engine_type": "vLLM", "dp_rank": 0, "replay_endpoint": None}
    head = {"model_name": "qwen", "tenant_id": "default"}
    assert (await motor.http.get("/workers")).json() == {
        "workers": [{"instance_id": "vllm-prefill-1", **head, "block_size": 128, "endpoints": {"0": endpoint}}],
        "indexer": [{**head, "worker_count": 1, "total_blocks": 12}],
    }


@pytest.mark.parametrize("endpoint", ["", "127.0.0.1:5557", "tcp://*:5557", "tcp://127.0.0.1:99999"])
async def test_a_bad_endpoint_registers_nothing(motor, endpoint):
    status, body = await motor.register(endpoint=endpoint)
    assert (status, list(body)) == (500, ["error"])
    assert (await motor.http.get("/workers")).json() == {"workers": [], "indexer": []}


async def test_registering_again_keeps_the_blocks_unless_the_backend_changes(motor, engines):
    await motor.register(store_backend="Mooncake")
    await motor.events(wire_stored(ONE))
    for seed in (2, 3):
        engine = engines(replay=False)
        await motor.register(store_backend="MOONCAKE", endpoint=engine.source.endpoint)
        await engine.heard()
        engine.publish(wire_stored(tokens := prompt(seed, 1)))
        await until(lambda tokens=tokens: motor.ends(tokens), {"w1/0": (1, 0, 0)})
        assert await motor.ends() == {"w1/0": (5, 0, 0)}
    await motor.register(store_backend="Memcache")
    assert await motor.ends() == {}
    await engine.heard(0)


async def test_unregister_drops_one_rank_under_its_own_model_and_tenant(motor):
    for rank in (0, 1):
        await motor.register(dp_rank=rank, tenant_id="t")
        await motor.events(wire_stored(ONE, dp_rank=rank), wire_stored(ONE, dp_rank=rank, medium="cpu"))
    assert await motor.register(path="/unregister", modelname="other") == (200, OK)
    assert await motor.ends(tenant_id="t") == {"w1/1": (5, 5, 0)}
    assert await motor.query() == (404, {"error": "no indexer for model=qwen tenant=default"})
    assert await motor.register("X", "/unregister") == (404, {"error": "instance X not found"})


@pytest.mark.parametrize("content_type", ["application/json", "application/msgpack", "application/x-msgpack"])
async def test_query(motor, content_type):
    codec, answered = (
        (msgspec.json, content_type) if "json" in content_type else (msgspec.msgpack, "application/msgpack")
    )

    async def query(**fields):
        body = codec.encode({"model": "qwen", "block_size": 128} | fields)
        response = await motor.http.post("/query", content=body, headers={"content-type": content_type})
        assert response.headers["content-type"] == answered
        return response.status_code, codec.decode(response.content)

    tokens = prompt(1, 6, 128)
    for name in ("vllm-prefill-1", "idle"):
        await motor.register(name, block_size=128)
    on_cpu = wire_stored(tokens[:640], 3, 128, medium="cpu")
    await motor.events(wire_stored(tokens[:384], size=128), on_cpu, name="vllm-prefill-1")
    hit = {"matched_tokens": 640, "npu_blocks": 3, "cpu_blocks": 2, "disk_blocks": 0}
    hit |= {"npu_end": 3, "cpu_end": 5, "disk_end": 0}
    expected = {"default": {"vllm-prefill-1": {"longest_matched": 640, "DP": {"0": hit}}}}
    assert await query(token_ids=tokens) == (200, expected)
    assert await query(token_ids=[1, 2, 3]) == await query(token_ids=[]) == (200, {"default": {}})
    assert await query(token_ids=[1], model="M", tenant_id="T") == (404, {"error": "no indexer for model=M tenant=T"})
    for bad in ({}, {"token_ids": [-1]}, {"token_ids": ["1"]}, {"token_ids": [1], "block_size": 0}):
        status, body = await query(**bad)
        assert (status, list(body)) == (400, ["error"])


@pytest.mark.parametrize(
    ("npu", "cpu", "disk", "ends", "blocks"),
    [
        ((0, 2), (2, 3), (3, 5), (2, 3, 5), (2, 1, 2)),
        ((0, 2), (3, 5), (0, 0), (2, 0, 0), (2, 0, 0)),
        ((0, 3), (0, 1), (3, 4), (3, 1, 4), (3, 0, 1)),
        ((1, 5), (0, 0), (0, 2), (0, 0, 2), (0, 0, 2)),
    ],
)
async def test_the_tiers_continuation_rule(motor, npu, cpu, disk, ends, blocks):
    await motor.register()
    for medium, (start, end) in {"HBM": npu, "cpu_pinned": cpu, "SSD": disk}.items():
        await motor.events(wire_stored(ONE, medium=medium), wire_removed(IDS[:start] + IDS[end:], medium=medium))
    hit = (await motor.query())[1]["default"]["w1"]["DP"]["0"]
    assert tuple(hit[f"{tier}_end"] for tier in ("npu", "cpu", "disk")) == ends
    assert tuple(hit[f"{tier}_blocks"] for tier in ("npu", "cpu", "disk")) == blocks
    assert hit["matched_tokens"] == 4 * sum(blocks)


@pytest.mark.parametrize(
    ("tokens", "size", "hashes"),
    [([1, 2, 3, 4, 5, 6], 4, [14643705804678351452, 6688820035109214136]), (range(128), 128, [9509643624113304476])],
)
async def test_query_by_hash(motor, tokens, size, hashes):
    event = {"type": "stored", "block_hashes": [11, 12][: len(hashes)], "token_ids": list(tokens), "block_size": size}
    await motor.events(event, model_name="qwen")
    answer = await motor.post("/query_by_hash", {"model": "qwen", "block_size": size, "block_hashes": hashes})
    assert answer[1]["default"]["w1"]["longest_matched"] == size * len(hashes)
    assert answer == await motor.query(list(tokens), block_size=size)


async def test_the_four_posted_events(motor):
    first = {"event_id": 1, "dp_rank": 0, "type": "stored", "medium": "npu", "parent_hash": None}
    events = [
        first | {"block_hashes": [11], "token_ids": [1, 2, 3, 4], "block_size": 4},
        {
            "event_id": 2,
            "type": "stored",
            "parent_hash": 11,
            "blocks": [{"block_hash": 12, "tokens_hash": 6688820035109214136}],
        },
        {"event_id": 3, "type": "removed", "block_hashes": [12]},
        {"event_id": 4, "type": "cleared"},
    ]
    assert await motor.events(*events, model_name="qwen", shutdown=False) == (200, OK | {"events_applied": 4})
    for event, left in zip(events, [{"w1/0": (1, 0, 0)}, {"w1/0": (2, 0, 0)}, {"w1/0": (1, 0, 0)}, {}], strict=True):
        await motor.events(event)
        assert await motor.ends([1, 2, 3, 4, 5, 6]) == left


async def test_aliases_nesting_and_signed_parents(motor):
    big = (1 << 64) - 5
    _, answer = await motor.events(
        {"event_type": "BlockStored", "blocks": [{"block_hash": big, "tokens_hash": 14643705804678351452}]},
        {"data": {"stored": {"parent_hash": -5, "blocks": [{"block_hash": 2, "tokens_hash": 6688820035109214136}]}}},
        model_name="qwen",
    )
    assert (answer["events_applied"], await motor.ends([1, 2, 3, 4, 5, 6])) == (2, {"w1/0": (2, 0, 0)})
    await motor.events({"legacy_type": "BlockRemoved", "seq_hashes": ["0x2"]})
    assert await motor.ends([1, 2, 3, 4, 5, 6]) == {"w1/0": (1, 0, 0)}


async def test_hashes_sent_as_bytes_stay_bytes_beside_nested_fields(motor):
    await motor.events(wire_stored(ONE), model_name="qwen")
    event = {"event_id": 1, "block_hashes": [IDS[2].to_bytes(8)], "data": "removed"}
    body = msgspec.msgpack.encode({"instance_id": "w1", "events": [event]})
    await motor.http.post("/events", content=body, headers={"content-type": "application/msgpack"})
    assert await motor.ends() == {"w1/0": (2, 0, 0)}


@pytest.mark.parametrize(
    ("event", "complaint"),
    [
        (wire_stored(prompt(2, 3), 1), "unknown parent"),
        (wire_stored(ONE[:4], parent_block_hash=IDS[0]), "self-referencing"),
        ({"type": "heartbeat"}, "not of type"),
        (wire_stored(ONE, medium="tape"), "unknown medium"),
        (wire_stored(ONE, token_ids=[1]), "are not 5 blocks"),
        (wire_stored(ONE, size=8, medium="cpu"), "do not fit"),
    ],
)
async def test_a_bad_event_is_reported_and_loses_nothing(motor, event, complaint):
    status, answer = await motor.events(wire_stored(ONE), event, model_name="qwen")
    [error] = answer.pop("errors")
    assert (status, answer) == (500, {"status": "partial", "events_applied": 1})
    assert error.startswith("dp_rank=0: ")
    assert complaint in error
    assert await motor.ends() == {"w1/0": (5, 0, 0)}


async def test_events_of_an_unregistered_instance_need_a_model(motor):
    status, answer = await motor.events(wire_stored(ONE))
    assert (status, answer["events_applied"]) == (500, 0)


async def test_malformed_requests(motor, monkeypatch):
    async def status(path, content, content_type="application/json"):
        response = await motor.http.post(path, content=content, headers={"content-type": content_type})
        assert list(response.json()) == ["error"]
        return response.status_code

    assert await status("/register", b"{") == await status("/query", b"\xff") == 400
    assert await status("/query", b'{"x":' + b"[" * 100_000) == 400
    assert await status("/register", b"{}") == await status("/events", b'{"instance_id":"w","events":[{}]}') == 422
    assert await status("/register", b"{}", "text/plain") == 415
    assert await status("/nowhere", b"{}") == 404
    monkeypatch.setattr(api, "MAX_BODY_BYTES", 10)
    assert await status("/query", b" " * 11) == 413


async def test_health_and_metrics(motor):
    assert (await motor.http.get("/health")).text == "OK"
    await motor.events(wire_stored(ONE), model_name="qwen")
    await motor.query()
    families = text_string_to_metric_families((await motor.http.get("/metrics")).text)
    samples = {(s.name.removeprefix("kv_conductor_"), *s.labels.values()): s.value for f in families for s in f.samples}
    assert samples["queries_total", "query", "hit"] == samples["query_duration_seconds_count",] == 1
    assert samples["registered_workers",] == samples["events_total", "http", "applied"] == 1
    assert samples["index_blocks", "npu"] == 5
    assert samples["zmq_reconnects_total",] == samples["event_seq_anomalies_total", "gap", "zmq"] == 0


async def test_every_rank_is_replayed_and_the_events_block_size_wins(motor, engines):
    for rank in (0, 1):
        engine = engines()
        engine.publish(wire_stored(ONE[:16], size=8))
        source = engine.source
        await motor.register(dp_rank=rank, endpoint=source.endpoint, replay_endpoint=source.replay_endpoint)
    await until(motor.ends, {"w1/0": (4, 0, 0), "w1/1": (4, 0, 0)})


async def test_an_engines_url_under_every_medium_is_not_taken_for_a_pool(motor, engines):
    engine = engines()
    await motor.register(medium_endpoints=dict.fromkeys(("cpu", "npu", "disk"), engine.source.endpoint))
    await engine.heard()
    engine.publish(wire_stored(ONE[:8], medium="GPU"), wire_stored(ONE, 2, medium="CPU_PINNED"))
    await until(motor.ends, {"w1/0": (2, 5, 0)})


@pytest.mark.parametrize(("mode", "base", "salted"), [("legacy", 5, 5), ("v1", 0, 5)])
async def test_identity_modes(conductors, engines, mode, base, salted):
    motor, engine = Motor(await conductors(), identity_mode=mode), engines()
    await motor.register(endpoint=engine.source.endpoint)
    await engine.heard()
    engine.publish(wire_stored(ONE, lora_name="x", cache_salt="s"))
    plain = {"schema_version": 1, "adapter": {"kind": "base"}, "cache_salt": None}
    identity = plain | {"adapter": {"kind": "lora", "name": "x"}, "cache_salt": "s"}
    await until(lambda: motor.ends(cache_identity=identity), {"w1/0": (salted, 0, 0)})
    assert await motor.ends(cache_identity=plain) == ({"w1/0": (base, 0, 0)} if base else {})
    response = await motor.http.post("/events", json={"instance_id": "w1"})
    expected = (400, "1") if mode == "v1" else (200, None)
    assert (response.status_code, response.headers.get("X-KV-Identity-Protocol")) == expected


async def test_motors_workers_and_a_fleet_share_the_tree_but_not_placements(motor, engines):
    engine = engines()
    engine.publish(wire_stored(ONE[:8]))
    await motor.events(wire_stored(ONE), model_name="m")
    await motor.events(wire_stored(ONE), model_name="m", name="e")
    await motor.conductor.set_fleet(instance(sources=[engine.source]))
    await until(lambda: motor.ends(model="m"), {"w1/0": (5, 0, 0), "e/0": (2, 0, 0)})
    assert await motor.conductor.cached(ONE) == {0: 2}
    assert (await motor.register("e"))[0] == 409


class Pool:
    """Two ranks on this node, and a pool that reports for it."""

    async def start(self, motor, engines, kind):
        self.motor, self.kind, self.pool, self.ranks = motor, kind, engines(), [engines(), engines()]
        url = self.pool.source.endpoint
        if kind == "yuanrong":
            await motor.register("yuanrong-pool-127.0.0.1-qwen", medium_endpoints={"cpu": url, "disk": url})
        else:
            await motor.register(f"{kind}-pool", endpoint=url, store_backend=kind)
        for number, rank in enumerate(self.ranks):
            await motor.register(dp_rank=number, medium_endpoints={"npu": rank.source.endpoint}, store_backend=kind)
        for each in (self.pool, *self.ranks):
            await each.heard()
        return self

    async def _send(self, counter, send):
        totals = self.motor.registry.ingest.shared.totals
        before = totals[counter]
        send()
        await until(lambda: totals[counter], before + 1)

    async def offload(self):
        await self._send("zmq_applied", lambda: self.ranks[0].publish(wire_stored(ONE, medium="cpu")))

    async def report(self, what, ids, medium="cpu", node="127.0.0.1"):
        event = {"event_id": 1, "event_type": what, "medium": medium, "backend_id": node, "model_name": "qwen"}
        if self.kind == "memcache":
            batch = {"events": [event | {"block_hashes": [f"{each:#x}" for each in ids]}]}
        else:
            batch = [1700000000000, [event | {"seq_hashes": ids}], 0]
        await self._send("pool_applied", lambda: self.pool.publisher.publish_payload(msgspec.msgpack.encode(batch)))


@pytest.mark.parametrize("kind", ["mooncake", "memcache", "yuanrong"])
@pytest.mark.parametrize("pool_first", [True, False])
async def test_a_pooled_block_needs_both_halves_and_serves_the_whole_node(motor, engines, kind, pool_first):
    pool = await Pool().start(motor, engines, kind)
    await (pool.report("stored", IDS) if pool_first else pool.offload())
    assert await motor.ends() == {}
    await (pool.offload() if pool_first else pool.report("stored", IDS))
    assert await motor.ends() == {"w1/0": (0, 5, 0), "w1/1": (0, 5, 0)}
    await pool.report("removed", IDS[3:])
    await pool.report("removed", IDS, node="another-node")
    await pool.report("stored", IDS[3:], "disk")
    assert await motor.ends() == {"w1/0": (0, 3, 5), "w1/1": (0, 3, 5)}


async def test_halves_expire_and_a_move_between_tiers_outlives_the_offload(motor, engines):
    def expire_everything():
        while motor.registry.pooled.expire_some(float("inf")):
            pass

    pool = await Pool().start(motor, engines, "mooncake")
    await pool.report("stored", IDS)
    expire_everything()
    await pool.offload()
    assert await motor.ends() == {}
    await pool.report("stored", IDS[:2])
    expire_everything()
    await pool.report("stored", IDS[2:])
    await pool.report("removed", IDS[:2])
    await pool.report("stored", IDS[:2], "disk")
    assert await motor.ends() == {"w1/0": (0, 0, 2), "w1/1": (0, 0, 2)}
    await pool.report("cleared", [], "disk")
    expire_everything()
    assert not motor.registry.index.tree.roots


async def test_a_block_that_left_the_pool_before_its_offload_arrived_is_not_indexed(motor, engines):
    pool = await Pool().start(motor, engines, "mooncake")
    await pool.report("stored", IDS)
    await pool.report("removed", IDS[1:])
    await pool.offload()
    assert await motor.ends() == {"w1/0": (0, 1, 0), "w1/1": (0, 1, 0)}


async def test_the_manuals_example(motor):
    page = (Path(__file__).parents[2] / "docs/motor-api.md").read_text()
    for path, body in re.findall(r"curl -s localhost:13333(\S+) .*? -d '(.*?)'", page, re.DOTALL):
        answer = await motor.post(path, json.loads(body))
    assert answer == (200, json.loads(re.search(r"```json(.*?)```", page, re.DOTALL)[1]))
