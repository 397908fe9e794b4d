"""Motor's user_config.json becomes a file that loads, and nothing in it goes missing unannounced."""

import json
from pathlib import Path

import pytest

from coordinator.cli import main
from coordinator.config.schema import InstanceSettings, KvAffinity, KvEvents
from tests.support.config import load_config

SAMPLE = Path(__file__).parent / "user_config.json"
KEYS = {"KV_ADMIN_API_KEY": "admin", "KV_API_KEY_1": "one", "KV_API_KEY_2": "two"}


@pytest.fixture
def convert(tmp_path, capsys):
    def convert(data, **environment):
        (tmp_path / "in.json").write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        assert main(["convert", str(tmp_path / "in.json")]) == 0
        output = capsys.readouterr().out
        (tmp_path / "out.yaml").write_text(output)
        return load_config(tmp_path / "out.yaml", environment), output

    return convert


def test_settings_are_carried_over(convert):
    config, _ = convert(SAMPLE.read_text().replace("\n", "\r\n").encode("utf-8-sig"), POD_IP="10.0.0.5", **KEYS)
    listen, admin = config.listen, config.admin
    assert (listen.host, listen.port, listen.processes, listen.max_body_bytes) == ("10.0.0.5", 2025, 2, 16 << 20)
    assert (admin.host, admin.port, admin.api_key) == ("10.0.0.5", 2026, "admin")
    assert config.scheduler.policy == "kv_cache_affinity"
    assert config.scheduler.kv_affinity == KvAffinity(mode="load_gated", w_cpu=0.5, load_weight=2)
    assert (config.retries.max_attempts, config.timeouts.first_token_seconds) == (3, 120)
    assert [key.key for key in config.api_keys] == ["one", "two"]
    assert config.models[0].tokenizer == "org/model"
    events = KvEvents(endpoint="tcp://*:5557", replay_endpoint="tcp://*:6667")
    assert config.motor_instances == InstanceSettings(
        engine="vllm", block_size=128, kv_events=events, handoff="ascend_layerwise"
    )


def test_what_is_left_out_is_listed_without_its_value(convert):
    _, output = convert(SAMPLE.read_bytes(), **KEYS)
    listed = {line.split(": ")[1].rpartition(".")[2] for line in output.splitlines() if "Not carried over" in line}
    assert listed == {
        *("connect_timeout", "coordinator_obs_port", "retry_delay", "valid_keys", "pool_endpoint"),
        *("motor_deploy_config", "motor_engine_prefill_config"),
    }
    assert "hash-one" not in output


def test_motors_defaults_hold_but_a_keyless_admin_port_stays_on_loopback(convert):
    config, _ = convert({"motor_coordinator_config": {"odd\nlisten: x": 1}}, POD_IP="10.0.0.5")
    assert (config.listen.port, config.admin.port, config.admin.host) == (1025, 1026, "127.0.0.1")
    assert config.scheduler.policy == "load_balance"


@pytest.mark.parametrize("number", ["1e308", "NaN", "9" * 400, "9" * 5000], ids=len)
def test_a_number_out_of_range_is_listed(convert, number):
    document = {"motor_coordinator_config": {"rate_limit_config": {"max_request_body_size": "N"}}}
    _, output = convert(json.dumps(document).replace('"N"', number).encode())
    assert "max_request_body_size: listen.max_body_bytes: expected a whole number" in output


@pytest.mark.parametrize(("text", "message"), [('{\n"a": 1,\n}', "in.json:3: not valid JSON"), ("[]", "not Motor's")])
def test_another_kind_of_file_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "in.json").write_text(text)
    assert main(["convert", str(tmp_path / "in.json")]) == 2
    assert message in capsys.readouterr().err
