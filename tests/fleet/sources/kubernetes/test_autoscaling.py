"""deploy/autoscaling, under Kubernetes' own HPA controller and under promtool."""

import contextlib
import json
import re
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import yaml

from coordinator.demo.launch import Server
from tests.deploy.programs import DEPLOY, ROOT, output_of, program
from tests.fleet.sources.kubernetes.chart import CHART, helm
from tests.support.config import load_config
from tests.support.waiting import eventually

HPA, KEDA, ADAPTER = (
    yaml.safe_load((DEPLOY / f"autoscaling/{name}.yaml").read_text())
    for name in ("hpa", "keda", "prometheus-adapter-values")
)
ENGINES = yaml.safe_load((DEPLOY / "engines/vllm-gpu.yaml").read_text())
GROUP = "external.metrics.k8s.io"
METRIC = "kv_coordinator_desired_instances"


@contextlib.contextmanager
def metrics_api(cluster, namespace, values):
    """Stands in for prometheus-adapter. `values` holds the metric by label selector."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            document = {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": f"{GROUP}/v1beta1"}
            document["resources"] = [{"name": METRIC, "namespaced": True, "kind": "Metric", "verbs": ["get"]}]
            if url.path.endswith(f"/{METRIC}"):
                item = {"metricName": METRIC, "value": str(values[parse_qs(url.query)["labelSelector"][0]])}
                document = {"kind": "ExternalMetricValueList", "apiVersion": f"{GROUP}/v1beta1", "items": [item]}
            self.send_response(200 if url.path.startswith(f"/apis/{GROUP}") else 404)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

        def log_message(self, *_):
            pass

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cluster.folder / "tls.crt", cluster.folder / "tls.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        service = {"metadata": {"name": "adapter"}, "spec": {"type": "ExternalName", "externalName": "localhost"}}
        cluster.call("POST", f"/api/v1/namespaces/{namespace.name}/services", service)
        spec = {"group": GROUP, "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100}
        spec["service"] = {"namespace": namespace.name, "name": "adapter", "port": server.server_port}
        services, name = "/apis/apiregistration.k8s.io/v1/apiservices", f"v1beta1.{GROUP}"
        cluster.call("POST", services, {"metadata": {"name": name}, "spec": spec | {"insecureSkipTLSVerify": True}})
        try:
            yield
        finally:
            cluster.call("DELETE", f"{services}/{name}")
            server.shutdown()


def test_the_hpa_gives_the_engines_as_many_replicas_as_the_metric_says(cluster, namespace):
    deployments = f"/apis/apps/v1/namespaces/{namespace.name}/deployments"
    autoscalers = f"/apis/autoscaling/v2/namespaces/{namespace.name}/horizontalpodautoscalers"
    cluster.call("POST", deployments, ENGINES)
    cluster.call("POST", f"{autoscalers}?fieldValidation=Strict", HPA)
    no_window = {"spec": {"behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}}}}
    cluster.call("PATCH", f"{autoscalers}/qwen3-8b", no_window, "application/merge-patch+json")
    manager = Path(program("kube-apiserver")).resolve().with_name("kube-controller-manager")
    flags = [f"--kubeconfig={cluster.kubeconfig(namespace.name)}", "--secure-port=0", "--leader-elect=false"]
    flags += ["--controllers=horizontalpodautoscaling", "--horizontal-pod-autoscaler-sync-period=200ms"]
    values = {"model=qwen3-8b,role=mixed": 2}
    with metrics_api(cluster, namespace, values), Server(program(str(manager)), *flags) as controller:
        for desired, replicas in ((5, 5), (4, 4), (0, 1)):
            values["model=qwen3-8b,role=mixed"] = desired

            def has_scaled(replicas=replicas):
                found = cluster.call("GET", f"{deployments}/qwen3-8b")["spec"]["replicas"]
                assert found == replicas, controller.output()[-2000:]
                return True

            eventually(has_scaled, 60, 0.1)


def test_both_queries_give_the_models_need_once_however_many_coordinators_report_it(tmp_path):
    series = {
        'model="qwen3-8b",role="mixed",pod="a"': 3,
        'model="qwen3-8b",role="mixed",pod="b"': 2,
        'model="qwen3-8b",role="decode",pod="a"': 9,
        'model="other",role="mixed",pod="a"': 9,
    }
    (trigger,), (rule,) = KEDA["spec"]["triggers"], ADAPTER["rules"]["external"]
    asked = HPA["spec"]["metrics"][0]["external"]["metric"]
    assert (
        rule["seriesQuery"] == asked["name"] and KEDA["spec"]["scaleTargetRef"]["name"] == ENGINES["metadata"]["name"]
    )
    matchers = ",".join(f'{label}="{value}"' for label, value in asked["selector"]["matchLabels"].items())
    adapter_query = rule["metricsQuery"].replace("<<.Series>>", asked["name"]).replace("<<.LabelMatchers>>", matchers)
    case = {
        "input_series": [{"series": f"{METRIC}{{{labels}}}", "values": str(value)} for labels, value in series.items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": "0m", "exp_samples": [{"labels": labels, "value": 3}]}
            for query, labels in ((trigger["metadata"]["query"], "{}"), (adapter_query, f"{{{matchers}}}"))
        ],
        "interval": "1m",
    }
    (file := tmp_path / "tests.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    output_of(program("promtool"), "test", "rules", file)


def test_the_guides_values_make_a_config_and_a_scrape(tmp_path):
    guide = (ROOT / "docs/autoscaling.md").read_text()
    values = yaml.safe_load(re.search(r"```yaml\n(image:.*?)```", guide, re.DOTALL)[1])
    text = helm(tmp_path, tmp_path / "no-kubeconfig", "template", "kv-coordinator", CHART, values=values)
    by_kind = {manifest["kind"]: manifest for manifest in yaml.safe_load_all(text) if manifest}
    (file := tmp_path / "config.yaml").write_text(by_kind["ConfigMap"]["data"]["config.yaml"])
    (model,) = load_config(file, {"ADMIN_KEY": "admin", "CONDUCTOR_KEY": "conductor"}).models
    assert model.name == HPA["spec"]["metrics"][0]["external"]["metric"]["selector"]["matchLabels"]["model"]
    assert model.autoscaling.first_token_seconds == 3 and "ServiceMonitor" in by_kind
