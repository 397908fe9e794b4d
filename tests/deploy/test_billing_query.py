"""The query of the guide for teams, under promtool."""

import re

import yaml

from tests.deploy.programs import ROOT, output_of, program


def test_the_query_adds_up_coordinators_and_restarts(tmp_path):
    query = re.search(r"```promql\n(.*?)```", (ROOT / "docs/teams.md").read_text(), re.DOTALL)[1]
    millions = {
        ("a", "one", "prompt"): [0, 4, 0, 2],
        ("a", "two", "prompt"): [0, 0, 1, 2],
        ("a", "one", "cached"): [0, 3, 0, 2],
        ("a", "one", "output"): [0, 1, 0, 0],
        ("b", "one", "prompt"): [0, 1, 0, 1],
        ("b", "one", "cached"): [0, 0, 0, 0],
        ("b", "one", "output"): [0, 0, 0, 0],
    }
    series = [
        {
            "series": f'kv_coordinator_usage_tokens_total{{key="{key}",instance="{replica}",model="m",kind="{kind}"}}',
            "values": " ".join(str(value * 10**6) for value in values),
        }
        for (key, replica, kind), values in millions.items()
    ]
    costs = {"a": 3 * 0.50 + 5 * 0.05 + 1 * 2.00, "b": 2 * 0.50}
    expected = [{"labels": f'{{key="{key}"}}', "value": cost} for key, cost in costs.items()]
    check = {"expr": query, "eval_time": "3m", "exp_samples": expected}
    tests = [{"interval": "1m", "input_series": series, "promql_expr_test": [check]}]
    (file := tmp_path / "tests.yaml").write_text(yaml.safe_dump({"tests": tests}))
    output_of(program("promtool"), "test", "rules", file)
