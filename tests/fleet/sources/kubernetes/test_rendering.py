"""What can be checked of the chart and the example engines with no cluster."""

import json
import re
import tomllib

import pytest
import yaml

from coordinator.cli import main
from coordinator.config.schema import Kubernetes
from coordinator.fleet.sources.kubernetes.plan import plan_fleet
from coordinator.fleet.sources.kubernetes.pod import Condition, Metadata, Pod, PodStatus
from tests.deploy.programs import DEPLOY, ROOT, attempt
from tests.fleet.sources.kubernetes.chart import CHART, helm

EXAMPLE = yaml.safe_load((DEPLOY / "helm/example-values.yaml").read_text()) | {"image": {"repository": "image"}}


@pytest.fixture
def render(tmp_path):
    def run(changes=None, release="router", **options):
        values = EXAMPLE | (changes or {})
        return helm(tmp_path, tmp_path / "no-kubeconfig", "template", release, CHART, values=values, **options)

    return run


def of_kind(text, kind):
    return [manifest for manifest in yaml.safe_load_all(text) if manifest and manifest["kind"] == kind]


def test_the_chart_lints_and_has_the_packages_version(tmp_path):
    helm(tmp_path, tmp_path / "no-kubeconfig", "lint", "--strict", CHART, values=EXAMPLE)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_the_rendered_config_passes_check(render, tmp_path, monkeypatch):
    more = {"listen": {"max_body_bytes": 100 << 20}, "api_keys": [{"name": "web", "key": "${WEB_KEY}"}]}
    (config_map,) = of_kind(render({"config": EXAMPLE["config"] | more, "bindAddress": "::"}), "ConfigMap")
    (file := tmp_path / "config.yaml").write_text(config_map["data"]["config.yaml"])
    for name in ("ADMIN_KEY", "CONDUCTOR_KEY", "WEB_KEY"):
        monkeypatch.setenv(name, name.lower())
    assert main(["check", "--config", str(file)]) == 0


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"image": {}}, "set image.repository"),
        ({"config": {}}, "set config.models"),
        ({"frontend": {"replicas": 3}}, "'frontend' not allowed"),
        ({"conductor": {"replicas": 0}}, "/conductor/replicas"),
        ({"config": EXAMPLE["config"] | {"listen": {"port": 80}}}, "remove config.listen.port"),
        ({"config": EXAMPLE["config"] | {"listen": {"drain_delay_seconds": "1m"}}}, "as a plain number"),
    ],
)
def test_bad_values_are_refused_by_name(render, changes, complaint):
    done = render(changes, run=attempt)
    assert done.returncode != 0 and complaint in done.stderr


def test_a_fixed_fleet_gets_no_rights_and_an_existing_secret_is_used(render):
    config = {"models": [{"instances": [{"url": "http://engine:8000"}]}]}
    text = render({"config": config, "existingSecret": "own-keys"})
    assert not of_kind(text, "Role") and not of_kind(text, "Secret")
    pods = [of_kind(text, kind)[0]["spec"]["template"]["spec"] for kind in ("Deployment", "StatefulSet")]
    assert not any(pod["automountServiceAccountToken"] for pod in pods)
    secrets = {one["valueFrom"]["secretKeyRef"]["name"] for pod in pods for one in pod["containers"][0]["env"]}
    assert secrets == {"own-keys"}


def test_a_pod_is_given_time_for_its_drain_delay(render):
    def grace_seconds(delay):
        text = render({"config": EXAMPLE["config"] | {"listen": {"drain_delay_seconds": delay}}})
        return of_kind(text, "Deployment")[0]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]

    assert grace_seconds(29.5) == grace_seconds(0) + 30


def test_the_longest_release_name_still_fits(render):
    (conductor,) = of_kind(render(release="a" * 53), "StatefulSet")
    # Its pods carry the name and a revision's hash in one label of 63 characters.
    assert len(conductor["metadata"]["name"]) <= 52 and "kv-coordinator" in conductor["metadata"]["name"]


@pytest.mark.parametrize("file", sorted((DEPLOY / "engines").glob("*.yaml")), ids=lambda file: file.name)
def test_example_engines_are_selected_and_publish_where_their_pods_say(file):
    selectors = [model["kubernetes"]["selector"] for model in EXAMPLE["config"]["models"]]
    for manifest in yaml.safe_load_all(file.read_text()):
        template = manifest["spec"].get("template") or manifest["spec"]["leaderWorkerTemplate"]["leaderTemplate"]
        (selector,) = [one for one in selectors if one == f"app={template['metadata']['labels']['app']}"]
        pod = Pod(
            Metadata("a", "ns", **template["metadata"]), PodStatus("Running", "::1", (Condition("Ready", "True"),))
        )
        (instance,) = plan_fleet([pod], Kubernetes(selector=selector), {}).instances
        container = template["spec"]["containers"][0]
        flags = dict(word.split("=", 1) for word in container.get("command") or container["args"] if "=" in word)
        events = json.loads(flags["--kv-events-config"])
        assert instance.kv_events.endpoint == events["endpoint"]
        assert instance.kv_events.replay_endpoint == events["replay_endpoint"]
        assert instance.url.endswith(f":{container['ports'][0]['containerPort']}")


def test_the_values_in_the_docs_render(render):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        assert of_kind(render(yaml.safe_load(block)), "Role")
