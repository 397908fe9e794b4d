import sys

import pytest

from coordinator.cli import main


@pytest.fixture
def complaint_about(tmp_path, capsys):
    def check(model):
        (file := tmp_path / "fleet.yaml").write_text(f"models:\n  - {model}\n")
        assert main(["check", "--config", str(file)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return check


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ("{kubernetes: {selector: a=b}}", 'missing key "name"'),
        ("{name: m, kubernetes: {port: 80}}", 'missing key "selector"'),
        ("{name: m, kubernetes: {inference_pool: p, selector: a=b}}", 'remove "selector" and "port"'),
        ("{name: m, kubernetes: {inference_pool: llm/p}}", 'its namespace goes under "namespace"'),
        ("{name: m, kubernetes: {selector: 'a: b'}}", "as for kubectl -l"),
        ("{name: m, kubernetes: {selector: a=b, namespace: A/b}}", "lower-case letters"),
        ("{name: m, kubernetes: {selector: a=b, kubeconfig: absent}}", "cannot read"),
        ("{name: m, kubernetes: {selector: a=b, instance: {kv_events: {endpoint: x}}}}", "not an event address"),
    ],
)
def test_a_bad_section_is_one_line(complaint_about, model, complaint):
    assert complaint in complaint_about(model)


def test_a_missing_extra_is_one_line(complaint_about, monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes_asyncio", None)
    assert "`kubernetes` extra" in complaint_about("{name: m, kubernetes: {selector: a=b}}")
