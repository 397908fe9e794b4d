"""The example configs, the schema and the systemd unit."""

import json
import shutil
import sys
from pathlib import Path

import jsonschema_rs
import pytest
import yaml

from coordinator.cli import main
from coordinator.fleet.resolve import resolve
from engine_adapters.discovery.facts import EngineFacts
from tests.deploy.programs import DEPLOY, attempt
from tests.support.config import load_config

SCHEMA = json.loads((DEPLOY / "config.schema.json").read_text())


def test_the_schema_file_is_current(capsys):
    assert main(["schema"]) == 0
    assert json.loads(capsys.readouterr().out) == SCHEMA, "run: kv-coordinator schema > deploy/config.schema.json"


@pytest.mark.parametrize("name", ["vllm-dp", "sglang-2p1d", "vllm-ascend"])
def test_an_example_passes_check_and_the_schema(name):
    file = DEPLOY / f"examples/{name}.yaml"
    assert main(["check", "--config", str(file)]) == 0
    document = yaml.safe_load(file.read_text())
    jsonschema_rs.validate(SCHEMA, document)
    document["models"][0]["instances"][0]["dp-size"] = 2
    assert not jsonschema_rs.is_valid(SCHEMA, document)


def test_the_sglang_example_reaches_all_sixteen_ranks_on_their_own_machines():
    (model,) = load_config(DEPLOY / "examples/sglang-2p1d.yaml").models
    ranks = resolve(model.instances[0], EngineFacts(), model.name).instance.ranks
    expected = [f"tcp://prefill-0{'ab'[rank // 8]}:{5557 + rank}" for rank in range(16)]
    assert [rank.events.endpoint for rank in ranks] == expected


@pytest.mark.skipif(shutil.which("systemd-analyze") is None, reason="this machine has no systemd")
def test_systemd_accepts_the_unit(tmp_path):
    text = (DEPLOY / "systemd/kv-coordinator.service").read_text()
    unit = tmp_path / "kv-coordinator.service"
    unit.write_text(text.replace("/opt/kv-coordinator/bin", str(Path(sys.executable).parent)))
    done = attempt("systemd-analyze", "verify", unit)
    # An unknown key is only a warning.
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr
