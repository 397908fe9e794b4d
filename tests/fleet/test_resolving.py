"""Settings win, then the engine's word, then convention."""

import msgspec
import pytest

from coordinator.config.schema import InstanceConfig
from coordinator.fleet.resolve import resolve
from coordinator.fleet.token_check import Sample, judge_tokens
from engine_adapters.discovery.addresses import Endpoint
from engine_adapters.discovery.facts import EngineFacts, Publisher, publishers_from


def resolved(config, **told):
    facts = EngineFacts()
    facts.learn("/route", **told)
    return resolve(msgspec.convert({"url": "http://node:8000"} | config, InstanceConfig), facts, "m")


def ranks(resolution):
    return [
        (rank.dp_rank, rank.pin, rank.events and rank.events.endpoint, rank.events and rank.events.replay_endpoint)
        for rank in resolution.instance.ranks
    ]


def publishing(numbers, endpoint="tcp://*:5557"):
    return {"ranks": tuple(numbers), "publishers": publishers_from(Publisher(Endpoint.parse(endpoint)), numbers)}


def test_an_engine_that_tells_nothing_gets_the_conventional_ports_and_a_warning():
    resolution = resolved({"dp_size": 2})
    assert ranks(resolution) == [(r, r, f"tcp://node:{5557 + r}", f"tcp://node:{6667 + r}") for r in range(2)]
    assert "conventional ports" in resolution.warnings[0]


def test_settings_win_and_the_disagreement_is_told():
    config = {"block_size": 128, "role": "prefill", "kv_events": {"endpoint": "tcp://*:7000"}}
    resolution = resolved(config, block_size=512, role="decode", version="0.30.1", **publishing([0, 1]))
    assert (resolution.instance.block_size, resolution.instance.role) == (128, "prefill")
    assert ranks(resolution) == [(0, 0, "tcp://node:7000", None), (1, 1, "tcp://node:7001", None)]
    assert resolution.warnings == ("role is set to prefill, but the engine says decode",)
    assert [resolution.origins[key] for key in ("block_size", "version", "engine")] == ["config", "/route", "default"]


@pytest.mark.parametrize(("served", "pins"), [([0, 1, 2], [0, 1, 2]), ([4, 5], [0, 1]), ([7], [0])])
def test_pins_count_from_the_ports_first_rank_in_vllms_internal_hybrid_and_external_modes(served, pins):
    expected = [(rank, pin, f"tcp://node:{5557 + rank}", None) for rank, pin in zip(served, pins, strict=True)]
    assert ranks(resolved({}, **publishing(served))) == expected
    assert ranks(resolved({"dp_size": len(served)}, **publishing(served))) == expected


@pytest.mark.parametrize(
    ("url", "told", "expected", "warns"),
    [
        ("http://node:1", "tcp://0.0.0.0:9", "tcp://node:9", False),
        ("http://node:1", "tcp://[::]:9", "tcp://node:9", False),
        ("http://[::1]:1", "tcp://*:9", "tcp://[::1]:9", False),
        ("http://node:1", "tcp://[fd00::2]:9", "tcp://[fd00::2]:9", False),
        ("http://node:1", "tcp://10.0.0.2:9", "tcp://10.0.0.2:9", False),
        ("http://node:1", "tcp://[::ffff:127.0.0.1]:9", "tcp://node:9", True),
        ("http://localhost:1", "tcp://[::ffff:127.0.0.1]:9", "tcp://127.0.0.1:9", False),
    ],
)
def test_an_endpoint_is_made_reachable_from_here(url, told, expected, warns):
    resolution = resolved({"url": url}, **publishing([0], told))
    assert (ranks(resolution)[0][2], bool(resolution.warnings)) == (expected, warns)


def test_ranges_give_each_hosts_ranks_their_address_and_pin():
    spans = [{"first": 2, "last": 3, "host": "fd00::2", "replay_port": 9000, "first_pin": 0}]
    assert ranks(resolved({"kv_events": {"ranks": spans}}, **publishing(range(4))))[1:] == [
        (1, 1, "tcp://node:5558", None),
        (2, 0, "tcp://[fd00::2]:5559", "tcp://[fd00::2]:9002"),
        (3, 1, "tcp://[fd00::2]:5560", "tcp://[fd00::2]:9003"),
    ]


def test_an_endpoint_that_we_bind_keeps_its_wildcard():
    events = {"endpoint": "tcp://*:7000", "replay_endpoint": "tcp://*:8000", "bind": True}
    assert ranks(resolved({"kv_events": events})) == [(0, 0, "tcp://*:7000", "tcp://node:8000")]


def test_no_port_is_guessed_for_an_engine_whose_events_are_off():
    resolution = resolved({}, publishers={})
    assert ranks(resolution) == [(0, 0, None, None)]
    assert "--kv-events-config" in resolution.warnings[0]
    assert ranks(resolved({"kv_events": {"enabled": False}}, **publishing([0]))) == [(0, 0, None, None)]


def test_a_worker_without_events_is_told_its_own_flag():
    (warning,) = resolved({"engine": "npu_worker"}, publishers={}).warnings
    assert "--no-kv-events" in warning and "--kv-events-config" not in warning


@pytest.mark.parametrize(
    ("pairs", "source", "warning"),
    [
        ([([1], [1]), ([2], None)], "local", None),
        ([([1], None)], "local", None),
        ([([1], [1]), ([1, 2, 3], [1, 5, 3])], "engine", "from token 1"),
        ([([1], [1]), (None, [2])], "engine", "disagree"),
        ([(None, [1])], "engine", "no local tokenizer"),
        ([(None, None)], "none", "by content"),
    ],
)
def test_whose_token_ids_are_used(pairs, source, warning):
    verdict = judge_tokens([Sample("chat", *pair) for pair in pairs])
    assert (verdict.source, bool(verdict.dialect_suffix)) == (source, source == "engine")
    assert warning in verdict.warning if warning else verdict.warning is None


def test_engines_share_a_dialect_only_if_their_ids_agree():
    first, same, other = (judge_tokens([Sample("chat", [0], ids)]).dialect_suffix for ids in ([1], [1], [2]))
    assert first == same != other
