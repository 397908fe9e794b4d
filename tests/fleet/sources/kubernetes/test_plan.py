import random

import msgspec
import pytest

from coordinator.config.schema import InstanceSettings, Kubernetes, KvEvents
from coordinator.fleet.sources.kubernetes.marks import LEADER_WORKER_SET, PREFIX, STATEFUL_SET_INDEX
from coordinator.fleet.sources.kubernetes.plan import plan_fleet
from coordinator.fleet.sources.kubernetes.pod import Condition, Metadata, Pod, PodStatus


def pod(name, ip="10.0.0.1", labels=None, annotations=None, ready=True, deleted=None, phase="Running"):
    metadata = Metadata(name, "ns", "1", deleted, labels or {}, annotations or {})
    return Pod(metadata, PodStatus(phase, ip, (Condition("Ready", str(ready)),)))


def node(index, size, group="0", **options):
    labels = {"name": "big", "group-index": group, "worker-index": str(index)}
    labels = {LEADER_WORKER_SET + key: value for key, value in labels.items()}
    size = {LEADER_WORKER_SET + "size": str(size)}
    return pod(f"big-{group}" + (f"-{index}" if index else ""), f"10.0.{group}.{index}", labels, size, **options)


def plan(*pods, told=None, every_pod_serves=False, **defaults):
    settings = Kubernetes(selector="app", every_pod_serves=every_pod_serves, instance=InstanceSettings(**defaults))
    return plan_fleet(pods, settings, told or {})


def hosts_by_rank(instance):
    return {rank: span.host for span in instance.kv_events.ranks for rank in range(span.first, span.last + 1)}


def test_annotations_beat_labels_and_labels_beat_the_settings():
    labels = {PREFIX + "role": "Prefill", PREFIX + "dp-size": "2", "other/role": "decode"}
    annotations = {PREFIX + "dp_size": " 4\n", PREFIX + "events-port": "7000", PREFIX + "engine": "npu-worker"}
    events = KvEvents(endpoint="tcp://*:1000", replay_endpoint="tcp://*:2000")
    (one,) = plan(pod("a", "fd00::1", labels, annotations), role="decode", block_size=64, kv_events=events).instances
    assert (one.url, one.id) == ("http://[fd00::1]:8000", "a.ns:8000")
    assert (one.role, one.dp_size, one.block_size, one.engine) == ("prefill", 4, 64, "npu_worker")
    assert one.kv_events == KvEvents(endpoint="tcp://*:7000", replay_endpoint="tcp://*:2000")


def test_a_pod_with_several_ports_is_several_instances():
    instances = plan(pod("a", annotations={PREFIX + "port": "7100-7102, 7200,7100"})).instances
    assert [one.id for one in instances] == ["a.ns:7100", "a.ns:7101", "a.ns:7102", "a.ns:7200"]


@pytest.mark.parametrize(
    ("marks", "complaint"),
    [
        ({"rol": "prefill"}, 'did you mean "role"?'),
        ({"role": "prefil"}, 'did you mean "prefill"?'),
        ({"api-key": "secret"}, "unknown label or annotation"),
        ({"url": "http://elsewhere"}, "unknown label or annotation"),
        ({"port": "http"}, "expected a whole number from 1 to 65535"),
        ({"port": "1-65535"}, "more than 64 ports"),
        ({"dp-size": "0"}, "expected a whole number"),
        ({"group": "a\nb"}, "printable"),
        ({"dp-size": "8", "events-port": "5557", "replay-port": "5560"}, "port ranges overlap"),
        ({"instance": "x", "node-index": "0"}, "kv-coordinator/nodes is missing"),
        ({"instance": "x", "nodes": "2", "node-index": "2"}, "from 0 to 1"),
    ],
)
def test_a_bad_mark_leaves_out_only_its_own_pod(marks, complaint):
    result = plan(pod("bad", annotations={PREFIX + key: value for key, value in marks.items()}), pod("good"))
    assert [one.id for one in result.instances] == ["good.ns:8000"]
    assert +result.pods == {"joined": 1, "invalid": 1}
    (problem,) = result.problems
    assert problem.startswith("pod bad is left out") and complaint in problem


@pytest.mark.parametrize(
    ("options", "state"),
    [
        ({"ready": False}, "not_ready"),
        ({"deleted": "2026-01-01T00:00:00Z"}, "terminating"),
        ({"phase": "Failed"}, "terminating"),
    ],
)
def test_one_unfit_pod_keeps_its_whole_instance_out(options, state):
    result = plan(pod("alone", **options), node(0, 2), node(1, 2, **options), node(0, 2, "1"), node(1, 2, "1"))
    assert [one.id for one in result.instances] == ["big-1.ns:8000"]
    assert +result.pods == {state: 3, "joined": 2}
    assert not result.problems


def test_a_selector_that_misses_the_workers_is_named():
    result = plan(node(0, 4))
    assert not result.instances
    assert "1 of 4 pods; the selector must match them all" in result.problems[0]


@pytest.mark.parametrize(
    ("ranks", "nodes", "expected"), [(4, 2, [0, 0, 1, 1]), (2, 2, [0, 1]), (2, 4, [0, 2]), (1, 2, [0])]
)
def test_ranks_publish_on_their_own_pods(ranks, nodes, expected):
    pods = [node(index, nodes) for index in range(nodes)]
    random.Random(0).shuffle(pods)
    (configured,) = plan(*pods, dp_size=ranks).instances
    (told,) = plan(*pods, told={"big-0.ns:8000": range(ranks)}).instances
    assert configured.url == "http://10.0.0.0:8000"
    assert hosts_by_rank(configured) == hosts_by_rank(told) == {r: f"10.0.0.{n}" for r, n in enumerate(expected)}


def test_a_stateful_set_forms_an_instance_by_its_pod_index():
    labels = {PREFIX + "instance": "p", PREFIX + "nodes": "2"}
    pods = [pod(f"p-{i}", f"10.0.0.{i}", labels | {STATEFUL_SET_INDEX: str(i)}) for i in range(2)]
    (one,) = plan(*pods, dp_size=2).instances
    assert hosts_by_rank(one) == {0: "10.0.0.0", 1: "10.0.0.1"}
    assert "same node index" in plan(*pods, pod("twin", labels=labels | {PREFIX + "node-index": "1"})).problems[0]


def test_pods_that_each_serve_http_are_not_grouped():
    instances = plan(node(0, 2), node(1, 2), every_pod_serves=True).instances
    assert [(one.url, one.kv_events.ranks) for one in instances] == [(f"http://10.0.0.{i}:8000", ()) for i in (0, 1)]


def test_a_canary_pod_divides_its_share_between_its_ports_and_adds_its_labels():
    marks = {PREFIX + "port": "1,2", PREFIX + "traffic_share": " 0.2\r\n", PREFIX + "labels": "release=canary, v=1.0,"}
    instances = plan(pod("a", annotations=marks), labels={"release": "stable", "zone": "z"}).instances
    assert [one.traffic_share for one in instances] == [0.1, 0.1]
    assert instances[0].labels == {"release": "canary", "zone": "z", "v": "1.0"}


@pytest.mark.parametrize(
    ("mark", "value"),
    [("traffic-share", "1.5"), ("traffic-share", "nan"), ("labels", "canary"), ("drain-seconds", "-1")],
)
def test_a_bad_rollout_mark_keeps_a_new_pod_out_and_a_serving_pod_as_it_was(mark, value):
    good = {PREFIX + "traffic-share": "0.1"}
    before, edited = plan(pod("a", annotations=good)).instances, pod("a", annotations=good | {PREFIX + mark: value})
    for earlier in ([], before):
        result = plan_fleet([edited], Kubernetes(selector="app"), {}, earlier)
        assert result.instances == earlier
        assert mark in result.problems[0] and value in result.problems[0]


@pytest.mark.parametrize(
    ("hook", "seconds", "ready", "expected"),
    [
        ({}, None, True, 300),
        ({"sleep": {"seconds": 100}}, None, True, 50),
        ({"exec": {"command": ["sh", "-c", "sleep 120"]}}, None, True, 60),
        ({"sleep": {"seconds": 100}}, "90", True, 90),
        ({}, "9000", True, 600),
        ({}, "0", True, None),
        ({}, None, False, None),
    ],
)
def test_a_deleted_pod_drains_while_its_engine_still_runs(hook, seconds, ready, expected):
    metadata = {"name": "a", "namespace": "ns", "annotations": {PREFIX + "drain-seconds": seconds} if seconds else {}}
    metadata |= {"deletionTimestamp": "1970-01-01T00:10:00Z", "deletionGracePeriodSeconds": 600}
    document = {
        "metadata": metadata,
        "spec": {"containers": [{"lifecycle": {"preStop": hook}}]},
        "status": {"podIP": "10.0.0.1", "conditions": [{"type": "Ready", "status": str(ready)}]},
    }
    result = plan(msgspec.convert(document, Pod))
    assert result.drain_ends == ({"a.ns:8000": expected} if expected else {})
    assert len(result.instances) == bool(expected)
    assert +result.pods == {"terminating": 1}
