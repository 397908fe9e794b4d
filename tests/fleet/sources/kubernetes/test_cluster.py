"""Discovery and the chart against a real API server. They share a file so that they share the server."""

import asyncio
import base64
import contextlib
import json
import os
import re

import httpx
import pytest
import yaml
from kubernetes_asyncio.config import incluster_config

from coordinator.config.schema import Kubernetes
from coordinator.demo.launch import Server, free_ports, local_url
from coordinator.fleet.sources.kubernetes import api
from coordinator.fleet.sources.kubernetes.follower import Follower
from coordinator.fleet.sources.kubernetes.marks import LEADER_WORKER_SET
from tests.deploy.programs import DEPLOY
from tests.fleet.sources.kubernetes.cable import Cable
from tests.fleet.sources.kubernetes.chart import CHART, helm, install_custom_kinds
from tests.support.client import CHAT, COMPLETIONS, request_body
from tests.support.exchange import Fault
from tests.support.serving import Coordinator
from tests.support.vllm import Vllm
from tests.support.waiting import eventually

PROMPT = request_body(COMPLETIONS, "model", list(range(1, 66)))


def model_in(namespace, tokenizer, kubeconfig=None, **settings):
    kubeconfig = kubeconfig or namespace.cluster.kubeconfig(namespace.name)
    section = {"selector": "app=engine", "kubeconfig": kubeconfig} | settings
    return {"name": "model", "tokenizer": str(tokenizer), "kubernetes": section}


def wait_states(coordinator, expected):
    def matches():
        listed = coordinator.admin.get("/instances").json()["instances"]
        assert {instance["id"]: instance["state"] for instance in listed} == expected
        return True

    eventually(matches, 60)


def test_pods_join_when_ready_and_drain_when_deleted(namespace, smol_tokenizer):
    with Vllm(smol_tokenizer, host="127.0.0.2", dp_size=2) as first, Vllm(smol_tokenizer, host="127.0.0.3") as second:
        a = namespace.add_engine("a", first, {"kv-coordinator/drain-seconds": "2"})
        b = namespace.add_engine("b", second, ready=False)
        namespace.add_engine("other-app", second, {"app": "other"})
        namespace.add_engine("misspelt", second, {"kv-coordinator/rol": "decode"})
        namespace.cluster.new_namespace().add_engine("other-team", second)
        with Coordinator(models=[model_in(namespace, smol_tokenizer)]) as coordinator:
            eventually(lambda: coordinator.probe("/readyz") == 200, 120)
            wait_states(coordinator, {a: "serving"})
            assert 'pod misspelt is left out: unknown label or annotation "kv-coordinator/rol"' in coordinator.log()
            assert "not ready: no instance" not in coordinator.log()
            pods = {one.labels["state"]: one.value for one in coordinator.samples("kubernetes_pods") if one.value}
            assert pods == {"joined": 1, "not_ready": 1, "invalid": 1}
            rules = (DEPLOY / "monitoring/alerts.yaml").read_text()
            assert all(coordinator.samples(name) for name in re.findall(r"kv_coordinator_(kubernetes_\w+)", rules))

            first.wait_subscribed()
            first.warm(1, PROMPT["prompt"])
            coordinator.wait_hits(PROMPT, {(a, 1): 64})
            first.script(Fault(hold_at=2))
            body = request_body(CHAT, "model", "Hello", stream=True)
            call = coordinator.open(CHAT, body).first_token()
            namespace.set_ready("b", True)
            namespace.delete_pod("a", grace_seconds=600)
            wait_states(coordinator, {a: "draining", b: "serving"})
            # The admin port knows before the front ends do, which for a moment may have no instance at all.
            eventually(lambda: coordinator.post(COMPLETIONS, PROMPT).headers["x-kv-instance"] == b)
            first.release()
            assert call.finish().text == first.expected_text(CHAT, body, 4)
            assert {received.state for received in first.requests} == {"finished"}
            wait_states(coordinator, {b: "serving"})
            assert f"{a} is draining gradually" in coordinator.log()

            namespace.label("b", {"kv-coordinator/traffic-share": "0.25"})
            eventually(lambda: coordinator.sync(b)["traffic_share"] == 0.25)
            namespace.label("b", {"kv-coordinator/traffic-share": "25"})
            eventually(lambda: 'traffic-share: expected a number from 0 to 1, not "25"' in coordinator.log())
            assert [coordinator.sync(b)[key] for key in ("state", "traffic_share")] == ["serving", 0.25]

            namespace.label("b", {"kv-coordinator/group": "rack-2"})
            eventually(lambda: '"rack-2"' in coordinator.admin.get(f"/instances/{b}").text)
            namespace.label("b", {"app": "quarantine"})
            wait_states(coordinator, {})


def test_a_multi_node_instance_is_followed_on_every_pod_and_survives_reloads(namespace, smol_tokenizer):
    leader = Vllm(smol_tokenizer, host="127.0.0.2", dp_size=4, reachable_ranks=(0, 1))
    worker = Vllm(smol_tokenizer, host="127.0.0.3", dp_size=4, reachable_ranks=(2, 3))
    worker.events_port, worker.replay_port = leader.events_port, leader.replay_port

    def marks(index):
        labels = {"name": "big", "group-index": "0", "worker-index": str(index)}
        labels = {LEADER_WORKER_SET + key: value for key, value in labels.items()}
        return {"labels": labels, "annotations": {LEADER_WORKER_SET + "size": "2"}}

    with leader, worker, Coordinator() as coordinator:
        name = namespace.add_engine("big-0", leader, **marks(0))
        coordinator.reload(models=[model := model_in(namespace, smol_tokenizer)])
        eventually(lambda: "has 1 of 2 pods" in coordinator.log())
        wait_states(coordinator, {})
        namespace.add_pod("big-0-1", worker.host, **marks(1))
        leader.wait_subscribed()
        worker.wait_subscribed()
        leader.warm(1, PROMPT["prompt"][:33])
        worker.warm(3, PROMPT["prompt"])
        eventually(lambda: coordinator.probe("/readyz") == 200, 120)
        coordinator.wait_hits(PROMPT, hits := {(name, 1): 32, (name, 3): 64})

        worker.publishers[3].buffer.clear()  # So that only a kept index can give the hit again.
        coordinator.reload(models=[model_in(namespace, smol_tokenizer, selector="app in (engine, spare)")])
        eventually(lambda: "2 pods in namespace" in coordinator.log())
        coordinator.wait_hits(PROMPT, hits)
        assert coordinator.post(COMPLETIONS, PROMPT).rank == (name, 3)

        coordinator.reload(models=[{"name": "model"}])
        wait_states(coordinator, {})
        assert not coordinator.samples("kubernetes_watch_up")
        coordinator.reload(models=[model])
        wait_states(coordinator, {name: "serving"})
        namespace.delete_pod("big-0-1", grace_seconds=600)
        wait_states(coordinator, {name: "draining"})
        assert 200 < coordinator.sync(name)["drain_seconds_left"] <= 300
        namespace.delete_pod("big-0-1")
        wait_states(coordinator, {})


def test_a_pod_deleted_while_the_watch_is_down_is_gone_after_the_410(cluster, namespace, smol_tokenizer):
    with Cable(cluster.port) as cable, Vllm(smol_tokenizer) as first, Vllm(smol_tokenizer) as second:
        a = namespace.add_engine("a", first)
        model = model_in(namespace, smol_tokenizer, cluster.kubeconfig(namespace.name, port=cable.port))
        with Coordinator(models=[model]) as coordinator:
            eventually(lambda: coordinator.probe("/readyz") == 200, 120)
            eventually(lambda: coordinator.metric("kubernetes_watch_up") == 1)
            cable.cut()
            eventually(lambda: coordinator.metric("kubernetes_watch_up") == 0)
            namespace.delete_pod("a")
            b = namespace.add_engine("b", second)
            cluster.forget_history()
            assert coordinator.post(COMPLETIONS, PROMPT).rank == (a, 0)
            cable.mend()
            wait_states(coordinator, {b: "serving"})
            assert "too far behind to resume (410)" in coordinator.log()
            eventually(lambda: coordinator.metric("kubernetes_watch_up") == 1)


@contextlib.asynccontextmanager
async def following(**settings):
    follower = Follower("model", Kubernetes(**{"selector": "app=engine"} | settings), lambda: None)
    task = asyncio.create_task(follower.run())
    try:
        yield follower
    finally:
        task.cancel()
        await asyncio.wait([task])


async def soon(condition):
    await asyncio.to_thread(eventually, condition)


async def test_in_a_pod_it_uses_the_service_account_and_reads_every_page(cluster, namespace, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("not yet valid")
    (tmp_path / "namespace").write_text(namespace.name)
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(cluster.ca_file))
    monkeypatch.setattr(api, "NAMESPACE_FILE", tmp_path / "namespace")
    monkeypatch.setattr(api, "PAGE_PODS", 2)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    monkeypatch.delenv("KUBECONFIG")
    for name in "abcde":
        namespace.add_pod(name)
    async with following() as follower:
        await soon(lambda: follower.was_tried)
        assert follower.pods is None
        (tmp_path / "token").write_text(cluster.token)
        await soon(lambda: follower.is_current)
        assert sorted(follower.pods) == list("abcde")


async def test_a_watch_that_dies_in_silence_is_replaced(cluster, namespace, monkeypatch):
    monkeypatch.setattr(api, "WATCH_SECONDS", 1)
    monkeypatch.setattr(api, "CONNECT_SECONDS", 1.0)
    with Cable(cluster.port) as cable:
        async with following(kubeconfig=cluster.kubeconfig(namespace.name, port=cable.port)) as follower:
            await soon(lambda: follower.is_current)
            cable.mute()
            namespace.add_pod("a")
            await soon(lambda: "a" in follower.pods)


async def test_refusals_are_explained(cluster, namespace, caplog):
    cluster.call("POST", f"/api/v1/namespaces/{namespace.name}/serviceaccounts", {"metadata": {"name": "bare"}})
    cases = {
        'grant "list" and "watch" on pods': {
            "kubeconfig": cluster.kubeconfig(namespace.name, namespace.token_of("bare"))
        },
        "400: unable to parse requirement": {"kubeconfig": cluster.kubeconfig(namespace.name), "selector": "a in b"},
        "name absent": {"kubeconfig": cluster.kubeconfig(namespace.name), "context": "absent"},
    }
    for complaint, settings in cases.items():
        async with following(**settings) as follower:
            await soon(lambda: follower.was_tried)
        assert complaint in caplog.text


def test_the_gateway_guides_chart_follows_its_pool_and_names_what_is_missing(cluster, namespace, smol_tokenizer):
    page = (DEPLOY.parent / "docs/gateway.md").read_text().partition("## On Kubernetes")[2]
    values, pool, _ = (
        each for block in re.findall(r"```yaml\n(.*?)```", page, re.S) for each in yaml.safe_load_all(block)
    )
    values["image"] = {"repository": "kv-coordinator"}
    helm(cluster.folder, cluster.kubeconfig(namespace.name), "install", "kv-coordinator", CHART, values=values)
    config = yaml.safe_load(fetch(namespace, "configmaps")["data"]["config.yaml"])
    reference, pod = pool["spec"]["endpointPickerRef"], pod_templates(namespace)[0]
    service = fetch(namespace, "services", reference["name"])["spec"]
    (port,), ports = (
        service["ports"],
        {each["name"]: each["containerPort"] for each in pod["spec"]["containers"][0]["ports"]},
    )
    assert service["selector"].items() <= pod["metadata"]["labels"].items()
    assert (port["port"], ports[port["targetPort"]]) == (reference["port"]["number"], config["picker"]["port"])

    (model,), group = config["models"], pool["apiVersion"].partition("/")[0]
    model["tokenizer"] = str(smol_tokenizer)
    model["kubernetes"]["kubeconfig"] = cluster.kubeconfig(namespace.name, namespace.token_of("kv-coordinator"))
    pools = f"/apis/{pool['apiVersion']}/namespaces/{namespace.name}/inferencepools"

    def change_pool(spec):
        cluster.call("PATCH", f"{pools}/qwen3-8b", {"spec": spec}, "application/merge-patch+json")

    with Vllm(smol_tokenizer) as first, Vllm(smol_tokenizer) as second, Coordinator(models=[model]) as coordinator:
        namespace.add_pod("a", labels={"app": "qwen3-8b", "kv-coordinator/port": str(second.port)})
        namespace.add_pod("b", labels={"app": "other"})
        eventually(lambda: "the cluster has no InferencePool" in coordinator.log())
        install_custom_kinds(cluster, group, ["InferencePool"])
        pool["spec"]["targetPorts"] = [{"number": first.port}]
        cluster.call("POST", pools, pool | {"metadata": {"name": "qwen3-8b-old"}})
        cluster.call("POST", pools, pool)
        wait_states(coordinator, {f"a.{namespace.name}:{first.port}": "serving"})

        both = [{"number": engine.port} for engine in (first, second)]
        change_pool({"selector": {"matchLabels": {"app": "other"}}, "targetPorts": both})
        wait_states(coordinator, serving := {f"b.{namespace.name}:{each['number']}": "serving" for each in both})

        cluster.call("DELETE", f"{pools}/qwen3-8b")
        complaint = f'there is no InferencePool "qwen3-8b" in namespace {namespace.name}; did you mean "qwen3-8b-old"?'
        eventually(lambda: complaint in coordinator.log())
        assert coordinator.metric("kubernetes_watch_up") == 0
        wait_states(coordinator, serving)


@pytest.fixture(scope="module")
def release(cluster, smol_tokenizer):
    """The chart with everything switched on, following pods in another namespace."""
    install_custom_kinds(cluster)
    home = cluster.new_namespace({"pod-security.kubernetes.io/enforce": "restricted"})
    engines = cluster.new_namespace()
    model = {"name": "model", "tokenizer": str(smol_tokenizer)}
    values = {
        "image": {"repository": "kv-coordinator"},
        "config": {
            "listen": {"processes": 1, "max_body_bytes": 100 << 20},
            "models": [model | {"kubernetes": {"selector": "app=engine", "namespace": engines.name}}],
        },
        "tokenizers": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}},
        "conductor": {"persistence": {"enabled": True}},
        "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "stack"}},
    }
    helm(cluster.folder, cluster.kubeconfig(home.name), "install", "kv-coordinator", CHART, values=values)
    return home, engines


def fetch(namespace, kind, name="kv-coordinator", group="api/v1"):
    return namespace.cluster.call("GET", f"/{group}/namespaces/{namespace.name}/{kind}/{name}")


def pod_templates(home):
    workloads = (("deployments", "kv-coordinator"), ("statefulsets", "kv-coordinator-conductor"))
    return [fetch(home, kind, name, "apis/apps/v1")["spec"]["template"] for kind, name in workloads]


def environment_of(container, home):
    def value(key):
        return base64.b64decode(fetch(home, "secrets", key["name"])["data"][key["key"]]).decode()

    return {variable["name"]: value(variable["valueFrom"]["secretKeyRef"]) for variable in container["env"]}


def test_the_charts_account_may_only_list_and_watch_the_engines_pods(cluster, release):
    home, engines = release
    cluster.call("POST", f"/api/v1/namespaces/{home.name}/serviceaccounts", {"metadata": {"name": "bare"}})

    def rights(account, namespace):
        with cluster.client(home.token_of(account)) as client:
            review = {"spec": {"namespace": namespace}}
            reply = client.post("/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", json=review)
        rules = reply.json()["status"]["resourceRules"]
        return {(verb, resource) for rule in rules for verb in rule["verbs"] for resource in rule["resources"]}

    def granted(namespace):
        return rights("kv-coordinator", namespace) - rights("bare", namespace)

    # The API server's authorizer learns of a new role a moment after it is stored.
    assert eventually(lambda: granted(engines.name)) == {("list", "pods"), ("watch", "pods")}
    assert granted(home.name) == granted("kube-system") == set()
    assert [pod["spec"]["automountServiceAccountToken"] for pod in pod_templates(home)] == [True, False]


def test_the_charts_pods_are_restricted_and_selected(cluster, release):
    home, _ = release
    front_end, conductor = pod_templates(home)
    for template in (front_end, conductor):
        pod = json.loads(json.dumps(template))
        pod["metadata"]["name"] = "trial"
        pod["spec"].setdefault("volumes", [{"name": "snapshot", "persistentVolumeClaim": {"claimName": "index"}}])
        cluster.call("POST", f"{home.pods}?dryRun=All", pod)

    def selected(labels):
        pods = {"front-end": front_end, "conductor": conductor}
        return [name for name, pod in pods.items() if labels.items() <= pod["metadata"]["labels"].items()]

    for suffix, component in (("", "front-end"), ("-admin", "front-end"), ("-conductor", "conductor")):
        assert selected(fetch(home, "services", f"kv-coordinator{suffix}")["spec"]["selector"]) == [component]
    for component in ("front-end", "conductor"):
        budget = fetch(home, "poddisruptionbudgets", f"kv-coordinator-{component}", "apis/policy/v1")
        assert selected(budget["spec"]["selector"]["matchLabels"]) == [component]

    monitor = fetch(home, "servicemonitors", group="apis/monitoring.coreos.com/v1")
    admin = fetch(home, "services", "kv-coordinator-admin")
    assert monitor["spec"]["selector"]["matchLabels"].items() <= admin["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"][0]["port"] == admin["spec"]["ports"][0]["name"]
    rules = fetch(home, "prometheusrules", group="apis/monitoring.coreos.com/v1")
    assert rules["spec"] == yaml.safe_load((DEPLOY / "monitoring/alerts.yaml").read_text())
    assert json.loads(fetch(home, "configmaps", "kv-coordinator-dashboard")["data"]["kv-coordinator.json"])["panels"]


def test_an_upgrade_keeps_the_keys_and_restarts_only_the_front_ends(cluster, release):
    home, _ = release
    keys, (front_end, conductor) = fetch(home, "secrets")["data"], pod_templates(home)
    flags = ("--reuse-values", "--set", "config.scheduler.max_queue_length=500")
    helm(cluster.folder, cluster.kubeconfig(home.name), "upgrade", "kv-coordinator", CHART, *flags)
    assert fetch(home, "secrets")["data"] == keys
    assert pod_templates(home)[0] != front_end and pod_templates(home)[1] == conductor


def test_the_charts_commands_config_and_account_make_a_working_fleet(cluster, release, smol_tokenizer, monkeypatch):
    """Does a kubelet's job by hand, with loopback in place of the cluster's addresses."""
    home, engines = release
    front_end, conductor = (template["spec"]["containers"][0] for template in pod_templates(home))
    config = yaml.safe_load(fetch(home, "configmaps")["data"]["config.yaml"])
    service = f"kv-coordinator-conductor.{home.name}.svc:13333"
    assert config["conductor"]["urls"] == [f"http://kv-coordinator-conductor-{i}.{service}" for i in (0, 1)]
    ports = [free_ports(), free_ports()]
    config["conductor"]["urls"] = [local_url(port) for port in ports]
    for section in ("listen", "admin"):
        config[section] |= {"host": "127.0.0.1", "port": free_ports()}
    for name, value in environment_of(front_end, home).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig(home.name, home.token_of("kv-coordinator")))

    with contextlib.ExitStack() as running:
        engine = running.enter_context(Vllm(smol_tokenizer, dp_size=2))
        conductors = []
        for port in ports:
            local = ("--host=127.0.0.1", f"--port={port}", f"--snapshot-file={cluster.folder}/index-{port}")
            flags, env = (*conductor["command"][1:], *local), environment_of(conductor, home)
            conductors.append(running.enter_context(Server.module("coordinator.conductor", *flags, env=env)))
        for server, port in zip(conductors, ports, strict=True):
            server.wait_ready(local_url(port) + conductor["readinessProbe"]["httpGet"]["path"])
        coordinator = Coordinator(**config)
        coordinator.admin.headers["authorization"] = f"Bearer {os.environ['ADMIN_KEY']}"
        running.enter_context(coordinator)
        eventually(lambda: coordinator.metric("kubernetes_watch_up") == 1, 60)
        name = engines.add_engine("a", engine)
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            url = coordinator.admin_url + front_end[probe]["httpGet"]["path"]
            eventually(lambda url=url: httpx.get(url, trust_env=False).status_code == 200, 120, 0.2)
        assert httpx.get(f"{coordinator.admin_url}/metrics", trust_env=False).status_code == 401

        engine.wait_subscribed(2)
        engine.warm(1, PROMPT["prompt"])
        coordinator.wait_hits(PROMPT, {(name, 1): 64})
        conductors[0].stop()
        eventually(lambda: coordinator.post(COMPLETIONS, PROMPT).reason == "cache_hit")


@pytest.mark.parametrize("file", sorted((DEPLOY / "engines").glob("*.yaml")), ids=lambda file: file.name)
def test_example_engines_are_valid_to_the_api_server(namespace, file):
    for manifest in yaml.safe_load_all(file.read_text()):
        options = "?dryRun=All&fieldValidation=Strict"
        if manifest["kind"] == "Deployment":
            namespace.cluster.call("POST", f"/apis/apps/v1/namespaces/{namespace.name}/deployments{options}", manifest)
            continue
        # Without its controller, only a LeaderWorkerSet's pods can be checked.
        for role in ("leaderTemplate", "workerTemplate"):
            template = {"metadata": {"name": "trial"}, "template": manifest["spec"]["leaderWorkerTemplate"][role]}
            namespace.cluster.call("POST", f"/api/v1/namespaces/{namespace.name}/podtemplates{options}", template)
