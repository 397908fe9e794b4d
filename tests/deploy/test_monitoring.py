"""The alert rules and the dashboard, under promtool and under a real Prometheus that scrapes the demo."""

import json
import math
import re
from pathlib import Path

import httpx
import pytest
import yaml

from coordinator.demo.launch import Server, free_ports, local_url
from tests.deploy.programs import DEPLOY, ROOT, output_of, program
from tests.support.client import CHAT, prose, request_body
from tests.support.waiting import eventually

ALERTS = DEPLOY / "monitoring/alerts.yaml"
CASES = Path(__file__).with_name("alert_cases.yaml")
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
VARIABLES = {"$namespace": ".*", "$job": "kv-coordinator", "$model": "demo", "$__rate_interval": "1m"}


def test_each_alert_fires_in_its_case_and_no_other_does(tmp_path):
    # Read as text: to YAML, promtool's 0x40 is a hexadecimal number.
    cases = yaml.load(CASES.read_text(), yaml.BaseLoader)
    assert {case["fires"] for case in cases} == {rule["alert"] for rule in RULES} | {"nothing"}
    tests = []
    for case in cases:
        series = {'up{job="kv-coordinator"}': "1x40"} | case["series"]
        firing = [{"labels": f'{{alertname="{case["fires"]}"}}', "value": 1}] if case["fires"] != "nothing" else []
        query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "40m"}
        tests.append(
            {
                "name": case["when"],
                "interval": "1m",
                "input_series": [{"series": name, "values": values} for name, values in series.items()],
                "promql_expr_test": [query | {"exp_samples": firing}],
            }
        )
    (file := tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    output_of(program("promtool"), "test", "rules", file)


def test_each_alert_has_its_runbook_entry():
    entries = re.findall(r"(?m)^### (KvCoordinator\w+)$", (ROOT / "docs/runbook.md").read_text())
    assert entries == [rule["alert"] for rule in RULES]
    assert [rule["annotations"]["runbook"] for rule in RULES] == [f"docs/runbook.md#{name.lower()}" for name in entries]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, smol_tokenizer):
    """Asks its API, after sending the demo one more request."""
    binary, folder = program("prometheus"), tmp_path_factory.mktemp("prometheus")
    port, admin_port, own_port = free_ports(), free_ports(), free_ports()
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [
            {"job_name": "kv-coordinator", "static_configs": [{"targets": [f"127.0.0.1:{admin_port}"]}]}
        ],
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    files = (f"--config.file={folder}/config.yaml", f"--storage.tsdb.path={folder}/data")
    flags = ("--timed", "--model", smol_tokenizer, "--port", port, "--admin-port", admin_port)
    with (
        Server(binary, *files, f"--web.listen-address=127.0.0.1:{own_port}") as server,
        Server.module("coordinator", "demo", *flags) as demo,
        httpx.Client(trust_env=False, timeout=60) as client,
    ):
        server.wait_ready(f"{local_url(own_port)}/-/ready")
        demo.wait_ready(f"{local_url(admin_port)}/readyz", 200)

        def ask(route, **parameters):
            body = request_body(CHAT, "demo", prose(100), max_tokens=2, stream=True)
            client.post(local_url(port) + CHAT, json=body).raise_for_status()
            reply = client.get(f"{local_url(own_port)}/api/v1/{route}", params=parameters)
            return reply.raise_for_status().json()["data"]

        yield ask


def wait_for_data(prometheus, queries):
    waiting = set(queries)

    def has_data(query):
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        return any(math.isfinite(float(row["value"][1])) for row in prometheus("query", query=query)["result"])

    def all_have_data():
        waiting.difference_update([query for query in waiting if has_data(query)])
        assert not waiting
        return True

    eventually(all_have_data, 45, 0.5)


def test_every_dashboard_query_returns_data(prometheus):
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    assert len(queries) > 30
    wait_for_data(prometheus, queries)


def test_every_rule_is_evaluated_on_series_that_exist_and_none_is_raised(prometheus):
    wait_for_data(prometheus, ["kv_coordinator_requests_total"])
    labels_by_name = {}
    for series in prometheus("series", **{"match[]": '{job="kv-coordinator"}'}):
        labels_by_name.setdefault(series["__name__"], set()).update(series)
    # Discovery's series are checked where there is a cluster.
    for rule in (rule for rule in RULES if "_kubernetes_" not in rule["expr"]):
        names = re.findall(r"\b(?:kv_coordinator_\w+|up)\b", rule["expr"])
        used = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", rule["expr"]))))
        used |= set(re.findall(r'(\w+)[=!]+~?"', rule["expr"]))
        used |= set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"]))
        assert used - {"namespace"} <= set().union(*(labels_by_name[name] for name in names)), rule["alert"]

    def all_are_quiet():
        rules = [rule for group in prometheus("rules")["groups"] for rule in group["rules"]]
        states = {rule["name"]: (rule["health"], rule["state"]) for rule in rules}
        assert states == {rule["alert"]: ("ok", "inactive") for rule in RULES}
        return True

    eventually(all_are_quiet, 45, 0.5)
