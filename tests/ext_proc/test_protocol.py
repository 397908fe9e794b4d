"""What needs no Envoy: header changes, the hint's forms, the choice of fallbacks, and the settings."""

import random
import socket
import sys

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from msgspec.structs import replace

from coordinator.cli import main
from coordinator.config.reload import plan_reload
from coordinator.config.schema import Admin, Config, Listen, Picker, Tls
from coordinator.core.fleet import Instance, Rank
from coordinator.core.placement import Candidate, Placement
from coordinator.demo.launch import free_ports
from coordinator.ext_proc import messages, schema
from coordinator.ext_proc.fallbacks import fallback_ranks
from coordinator.ext_proc.header_changes import HeaderChanges
from coordinator.ext_proc.server import PickerServer
from coordinator.ext_proc.service import ExternalProcessor
from coordinator.routing.body import JsonBody
from coordinator.routing.catalog import Catalog
from coordinator.routing.request import read_request
from coordinator.supervisor.ports import PortError, claim_ports


def test_header_changes_turn_any_headers_into_the_wanted_ones():
    rng = random.Random(0)

    def some():
        return [(rng.choice([b"a", b"b", b"c"]), rng.choice([b"1", b"2: 3"])) for _ in range(rng.randrange(5))]

    def in_order(pairs):
        return sorted(pairs, key=lambda pair: pair[0])

    for _ in range(500):
        present, wanted = [(b":path", b"/"), *some()], some()
        changes = HeaderChanges.between(present, b"".join(b"%b: %b\r\n" % pair for pair in wanted))
        kept = [pair for pair in present if pair[0] not in (*changes.removed, *changes.replaced)]
        added = [(name, value) for name, values in changes.replaced.items() for value in values]
        assert in_order(kept + added) == in_order([(b":path", b"/"), *wanted])


@pytest.mark.parametrize(
    ("hint", "subset"),
    [
        (None, None),
        ([], set()),
        ("", set()),
        (["127.0.0.1:1", "[::1]:2"], {"127.0.0.1:1", "[::1]:2"}),
        ("127.0.0.1:1, [::1]:2", {"127.0.0.1:1", "[::1]:2"}),
    ],
)
def test_an_absent_hint_allows_all_and_an_empty_one_none(hint, subset):
    given = schema.ProcessingRequest(request_headers={})
    entry = given.metadata_context.filter_metadata.add(key="envoy.lb.subset_hint")
    entry.value.update({"other": 1} if hint is None else {"x-gateway-destination-endpoint-subset": hint})
    assert messages.decode(given.SerializeToString()).subset == subset


def instance(name, ranks=2, **facts):
    facts = {"version": "0.35.0", "served_names": ("m",)} | facts
    own = tuple(Rank(rank, rank) for rank in range(ranks))
    return Instance(id=name, url=f"http://{name}", model="m", ranks=own, block_size=16, **facts)


def fallbacks(others, runner_up=None, turn=0, **wanted):
    catalog = Catalog((), [instance("chosen"), *others])
    request = read_request("completions", JsonBody.of({"model": "m", "prompt": "Hi"}), catalog)
    candidates = (Candidate(runner_up, 0, 0, 0, 0.0),) if runner_up else ()
    placement = Placement(("chosen", 1), "cold", candidates=candidates)
    demand = replace(request.for_scheduler(), prompt_tokens=100, **wanted)
    return list(fallback_ranks(catalog, request, demand, placement, lambda each: each.id == "other-key", turn))


def test_a_fallback_is_an_instance_that_would_have_been_sent_the_same_bytes():
    unlike = [
        instance("no-such-pin", ranks=1),
        instance("other-name", served_names=("n",)),
        instance("other-key"),
        instance("cordoned", state="cordoned"),
        instance("canary", traffic_share=0.1),
        instance("decode", role="decode"),
        instance("short", max_model_len=50),
    ]
    assert fallbacks([*unlike, instance("alike", ranks=4)]) == [("alike", 1)]


def test_fallbacks_begin_with_the_runner_up_take_turns_and_keep_to_the_subset():
    others = [instance(name) for name in "abc"]
    assert fallbacks(others, "c") == [("c", 1), ("a", 1), ("b", 1)]
    assert {fallbacks(others, turn=turn)[0][0] for turn in range(4)} == set("abc")
    assert fallbacks(others, "c", among=("chosen", "b")) == [("b", 1)]
    assert fallbacks(others, only_instance="chosen") == []


async def test_tls_is_served_and_a_renewed_certificate_is_taken_up(tmp_path):
    tls = Tls(cert_file=str(tmp_path / "cert.pem"), key_file=str(tmp_path / "key.pem"))

    def issue():
        leaf = (authority := trustme.CA()).issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(tls.cert_file)
        leaf.private_key_pem.write_to_path(tls.key_file)
        return grpc.ssl_channel_credentials(authority.cert_pem.bytes())

    async def readiness(trusting):
        async with grpc.aio.secure_channel(f"127.0.0.1:{port}", trusting, [("grpc.enable_http_proxy", 0)]) as channel:
            request = health_pb2.HealthCheckRequest(service="readiness")
            answer = await health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
        return answer.ServingStatus.Name(answer.status)

    first, port, server = issue(), free_ports(), PickerServer(ExternalProcessor(None, None))
    await server.set_ready(False)
    await server.start(Picker(port=port, tls=tls))
    try:
        assert await readiness(first) == "NOT_SERVING"
        second = issue()
        server.renew_certificate(tls)
        await server.set_ready(True)
        assert await readiness(second) == "SERVING"
    finally:
        await server.drain(0)


@pytest.mark.parametrize(
    ("section", "complaint"),
    [
        ("{port: 8080}", "picker.port: port 8080 is already listen.port"),
        ("{health_port: 9002}", "picker.health_port: port 9002 is already picker.port"),
        ("{tls: {cert_file: absent, key_file: absent}}", "cannot read"),
        ("{}", "`picker` extra"),
    ],
)
def test_a_bad_section_names_its_cause(tmp_path, capsys, monkeypatch, section, complaint):
    if "extra" in complaint:
        monkeypatch.setitem(sys.modules, "grpc_health", None)
    (file := tmp_path / "fleet.yaml").write_text(f"picker: {section}\n")
    assert main(["check", "--config", str(file)]) == 2
    assert complaint in capsys.readouterr().err


def test_a_port_that_another_picker_holds_is_not_shared_unnoticed():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        config = Config(listen=Listen(port=0), admin=Admin(port=0), picker=Picker(port=other.getsockname()[1]))
        with pytest.raises(PortError, match=r"already in use.*picker\.port"):
            claim_ports(config)


def test_a_reload_neither_starts_nor_stops_the_picker():
    off, on = Config(), Config(picker=Picker())
    assert plan_reload(off, off, on) == (off, ["picker"])
    assert plan_reload(on, on, off) == (on, ["picker"])
