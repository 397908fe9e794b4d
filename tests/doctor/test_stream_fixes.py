import pytest

from coordinator.config.schema import InstanceConfig, KvEvents, RankRange
from coordinator.doctor.evidence import Evidence, Trial
from coordinator.doctor.stream_diagnosis import check_events, check_replay
from coordinator.fleet.resolve import resolve
from coordinator.fleet.token_check import TokenVerdict
from coordinator.ipc.conductor import StreamStatus
from engine_adapters.discovery.addresses import Endpoint
from engine_adapters.discovery.facts import EngineFacts, Publisher

HOST_ONLY = RankRange(first=2, last=2, host="b")
WITH_PORTS = RankRange(first=2, last=2, port=7000, replay_port=7100)
CONNECTED = StreamStatus(state="live", connected=True)


def finding(check, span, publishers=None, endpoint="tcp://*:6000", **seen):
    settings = InstanceConfig(url="http://a", kv_events=KvEvents(endpoint=endpoint, ranks=(span,)))
    facts = EngineFacts(publishers=publishers)
    instance = resolve(settings, facts, "m").instance
    trials = [Trial(rank, b"", **seen) for rank in instance.ranks]
    (found,) = check(Evidence(instance, settings, facts, TokenVerdict(compared=1), trials), trials)
    return found


@pytest.mark.parametrize(("span", "key"), [(HOST_ONLY, "kv_events.endpoint"), (WITH_PORTS, "kv_events.ranks[0].port")])
@pytest.mark.parametrize(
    "seen",
    [
        {},
        {"publishers": {2: Publisher(Endpoint("*", 5559))}},
        {"stream": CONNECTED},
        {"stream": CONNECTED, "new_blocks": 1},
    ],
    ids=["closed", "told", "silent", "another's"],
)
def test_the_fix_names_the_key_that_gave_the_port(span, key, seen):
    fix = finding(check_events, span, **seen).fix
    assert key in fix and fix.count("kv_events.") == 1


def test_a_port_from_a_range_alone_counts_as_set():
    assert "wrong port" in finding(check_events, WITH_PORTS, endpoint=None).message


@pytest.mark.parametrize(("span", "key"), [(HOST_ONLY, "replay_endpoint"), (WITH_PORTS, "ranks[0].replay_port")])
def test_the_fix_names_the_key_that_gave_the_replay_port(span, key):
    assert finding(check_replay, span, stream=CONNECTED, holders={2}).fix.endswith(f"check kv_events.{key}")
