"""A file as people really save it reads like a clean one, and a wrong one names its line and key."""

import argparse
import codecs

import pytest
import trustme
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from coordinator.cli import main
from coordinator.config.document import read_document
from coordinator.config.errors import ConfigError
from coordinator.config.flags import add_config_arguments, config_from_args
from coordinator.config.load import checked_config
from coordinator.config.reload import plan_reload
from coordinator.config.schema import Admin, Config, Listen, Scheduling
from coordinator.config.urls import base_url
from tests.support.config import load_config

CLEAN = """\
listen: {host: 127.0.0.1, port: 9000, routing_headers: false}
scheduler: {policy: round_robin}
models:
  - name: modèle
    instances:
      - url: http://prefill-0:8000
        engine: sglang
        version: "0.30"
        dp_size: 16
        kv_events: {endpoint: "tcp://*:5557", replay_endpoint: "tcp://*:6667"}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, **environment):
        (tmp_path / "fleet.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "fleet.yaml", environment)

    return load


@pytest.fixture
def fault(load, tmp_path):
    def fault(text, **environment):
        with pytest.raises(ConfigError) as raised:
            load(text, **environment)
        return str(raised.value).replace(f"{tmp_path}/", "")

    return fault


def from_flags(*words):
    parser = argparse.ArgumentParser()
    add_config_arguments(parser)
    return config_from_args(parser.parse_args([str(word) for word in words]))


def instances(*entries):
    return "models:\n  - instances:\n" + "".join(f"      - {{{entry}}}\n" for entry in entries)


VARIANTS = {
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "letter case": CLEAN.replace("sglang", "SGLang").replace("round_robin", "Round-Robin").replace("false", "FALSE"),
    "unquoted version": CLEAN.replace('"0.30"', "0.30"),
    "quoted numbers": CLEAN.replace("9000", '"9000"').replace("16", "'16'"),
    "trailing blanks": CLEAN.replace("\n", " \t\n\n"),
    "no-break spaces": CLEAN.replace("  ", "\xa0\xa0").replace(": ", ":\xa0"),
    "document marks": f"---\n{CLEAN}---\n",
    "empty section": CLEAN + "admin:\n  # port: 1\n",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_reads_the_same_however_it_was_saved(load, variant):
    clean = load(CLEAN)
    assert (clean.listen.port, clean.models[0].name, clean.models[0].instances[0].version) == (9000, "modèle", "0.30")
    assert load(VARIANTS[variant]) == clean


def test_the_environment_fills_values_of_any_type_and_is_never_read_as_yaml(load):
    config = load(
        "# ${UNSET}\n"
        "listen: {port: ${PORT}, routing_headers: ${HEADERS:-no}, host: ${HOST:-::1}}\n"
        "admin: {api_key: ${KEY}}\n"
        "conductor: {api_key: ${NONE:-}}\n"
        "models: [{name: 'a-${PORT}-$${PORT}', chat_template_kwargs: {n: ${PORT}, text: '1', thinking: true}}]\n",
        PORT="9000",
        KEY="{a:#b,*c}\n",
    )
    assert config.listen == Listen(port=9000, routing_headers=False, host="::1")
    assert (config.admin.api_key, config.conductor.api_key) == ("{a:#b,*c}", None)
    assert config.models[0].name == "a-9000-${PORT}"
    assert config.models[0].chat_template_kwargs == {"n": 9000, "text": "1", "thinking": True}


def test_anchors_share_settings_between_instances(load):
    config = load("models:\n- instances:\n  - &a {url: 'http://a', dp_size: 4}\n  - {<<: *a, url: 'http://b'}\n")
    assert [(one.url, one.dp_size) for one in config.models[0].instances] == [("http://a", 4), ("http://b", 4)]


def test_relative_paths_start_at_the_file_and_hub_names_stay(load, tmp_path):
    (tmp_path / "tok").mkdir()
    (tmp_path / "chat.jinja").touch()
    config = load("models: [{tokenizer: tok, chat_template: chat.jinja}, {tokenizer: org/name}]")
    assert [model.tokenizer for model in config.models] == [str(tmp_path / "tok"), "org/name"]
    assert config.models[0].chat_template == str(tmp_path / "chat.jinja")


@pytest.mark.parametrize("name", ["absent", "x" * 300], ids=["absent", "too long"])
def test_a_missing_tokenizer_folder_is_only_a_warning(load, caplog, name):
    load(f"models: [{{tokenizer: ./{name}}}]")
    assert "fleet.yaml:1: models[0].tokenizer" in caplog.text


EVENTS = "kv_events: {endpoint: 'tcp://*:5557'"
FAULTS = [
    (CLEAN.replace("dp_size", "dp-size"), ':9: models[0].instances[0]: unknown key "dp-size"; did you mean "dp_size"?'),
    (CLEAN.replace("sglang", "sglnag"), ':7: models[0].instances[0].engine: unknown value "sglnag"; did you mean "sgl'),
    (CLEAN.replace("9000", "90000"), ":1: listen.port: must be at most 65535"),
    (CLEAN.replace("16", "1.5"), ":9: models[0].instances[0].dp_size: expected a whole number"),
    (CLEAN.replace("16", "true"), ":9: models[0].instances[0].dp_size: expected a whole number"),
    (CLEAN.replace("    instances", "\tinstances"), ":5: YAML does not allow a tab"),
    (CLEAN.replace("9000,", "[9000,"), ":1: not valid YAML"),
    (CLEAN + "listen: {}\n", ':11: duplicate key "listen"; it is already set at fleet.yaml:1'),
    (CLEAN + "---\nadmin: {}\n", ":12: a second YAML document"),
    (CLEAN.encode("latin-1"), ":4: this line is not valid UTF-8"),
    ("# nothing\n", ":1: the file holds no settings"),
    ("- a\n", ':1: expected "key: value" pairs'),
    ("a: &a [*a]\n", ":1: values are nested too deeply"),
    ("listen: !!python/object/apply:os.getcwd []\n", ":1: YAML tags are not supported"),
    ("health: {interval_seconds: 2MB}", ":1: health.interval_seconds: expected a number, or one with a unit"),
    ("retries: {budget_share: 20s}", ":1: retries.budget_share: expected a number with no unit"),
    ("health: {interval_seconds: .nan}", ":1: health.interval_seconds: expected a number"),
    ("\nlisten:\n  port: ${PORT}\n", ":3: port: the environment variable PORT is not set"),
    ("admin:\n  host: 0.0.0.0\n", ':2: admin.host: "0.0.0.0" is open to other machines with no key'),
    ("conductor: {host: '::'}", ':1: conductor.host: "::" is open to other machines with no key'),
    ("listen: {port: 8081}", ":1: admin.port: port 8081 is already listen.port"),
    ("listen: {host: 'localhost:80'}", ':1: listen.host: "localhost:80" is not a host'),
    ("listen: {tls: {cert_file: a.pem, key_file: b.pem}}", ':1: listen.tls.cert_file: cannot read "a.pem"'),
    ("conductor: {snapshot_file: no/file}", ":1: conductor.snapshot_file: the folder"),
    (f"telemetry: {{trace_file: {'x' * 300}/file}}", ":1: telemetry.trace_file: the folder"),
    ("listen: {processes: 257}", ":1: listen.processes: must be at most 256"),
    (CLEAN.replace("16", "4097"), ":9: models[0].instances[0].dp_size: must be at most 4096"),
    (
        instances("url: 'http://a', kv_events: {ranks: [{first: 3, last: 2}]}"),
        ":3: models[0].instances[0].kv_events.ranks[0].last: must be at least first",
    ),
    ("api_keys: [{name: a, key: k}, {name: b, key: k}]", ':1: api_keys[1].key: this is also the key of "a"'),
    ("models:\n- name: a\n- name: a\n", ':3: models[1].name: duplicate model name "a"'),
    ("models: {name: a}", ":1: models: expected a list"),
    (instances("dp_size: 2"), ':3: models[0].instances[0]: missing key "url"'),
    (
        instances("url: 'a:8000'"),
        ':3: models[0].instances[0].url: "a:8000" has no scheme; did you mean "http://a:8000"',
    ),
    (instances("url: 'http://::1:80'"), ":3: models[0].instances[0].url: "),
    (instances("url: 'http://a/'", "url: 'HTTP://A:80/v1'"), ":4: models[0].instances[1].url: duplicate instance"),
    (instances("url: 'http://a', id: x", "url: 'http://b', id: x"), ':4: models[0].instances[1].id: duplicate id "x"'),
    (instances("url: 'http://a', kv_events: {endpoint: 5557}"), ":3: models[0].instances[0].kv_events.endpoint: "),
    (CLEAN.replace("6667", "5560"), ":10: models[0].instances[0].kv_events.endpoint: port ranges overlap"),
    (CLEAN.replace("6667", "65530"), ":10: models[0].instances[0].kv_events.replay_endpoint: rank 6 would use port"),
    (
        instances(f"url: 'http://a:1', dp_size: 4, {EVENTS}}}", f"url: 'http://a:2', {EVENTS}}}".replace("57", "60")),
        ":4: models[0].instances[1].kv_events.endpoint: port ranges overlap: 5560 on a also belongs to a:1",
    ),
    (
        instances("url: 'http://a', kv_events: {ranks: [{first: 0, last: 3}, {first: 3, last: 7}]}"),
        ":3: models[0].instances[0].kv_events.ranks[1]: rank 3 is already in an earlier range",
    ),
]


@pytest.mark.parametrize(("text", "expected"), FAULTS, ids=[expected[:60] for _, expected in FAULTS])
def test_a_fault_names_its_line_and_key(fault, text, expected):
    assert fault(text).startswith(f"fleet.yaml{expected}")


def test_all_faults_are_told_at_once(fault):
    assert len(fault("listen: {prot: 1}\nadmin: {port: x}\nlogging: {level: loud}\n").splitlines()) == 3


def test_a_key_that_is_set_but_empty_does_not_switch_authentication_off(fault):
    assert "KEY is empty" in fault("admin: {api_key: ${KEY}}", KEY="")


@pytest.mark.parametrize(
    "text",
    [
        "admin: {api_key: 'hunter2 x'}",
        "admin: {api_key:hunter2}",
        "admin: {api_key: [hunter2]}",
        "admin: {api_key: 'hunter2}",
        "admin: {port: ${SECRET}}",
        instances("url: 'http://me:hunter2@a'"),
        "admin: {api_key: hunter2}\napi_keys: [{name: a, key: hunter2}]",
    ],
)
def test_messages_never_show_a_secret(fault, text):
    assert "hunter2" not in fault(text, SECRET="hunter2")


def test_a_certificate_must_match_its_key(fault, load, tmp_path):
    authority = trustme.CA()
    own, other = authority.issue_cert("a"), authority.issue_cert("b")
    own.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    text = "admin: {tls: {cert_file: cert.pem, key_file: key.pem}}"
    other.private_key_pem.write_to_path(tmp_path / "key.pem")
    assert "admin.tls: cert_file and key_file must be" in fault(text)
    own.private_key_pem.write_to_path(tmp_path / "key.pem")
    assert load(text).admin.tls.key_file == str(tmp_path / "key.pem")


PIECES = [*"{}[]:,-&*!|>'\"#\n\t \0", "${A}", "${", "\ue0009\ue001", "<<", "a", "1e999", "~", "9" * 5000, "tokenizer: "]


@settings(max_examples=300, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 12), st.sampled_from(PIECES)), max_size=3))
def test_a_damaged_file_loads_or_gives_a_located_message(tmp_path_factory, edits):
    text = CLEAN
    for position, length, piece in edits:
        text = text[:position] + piece + text[position + length :]
    try:
        checked_config(read_document(text.encode(), "f", {"A": "1"}), tmp_path_factory.getbasetemp())
    except ConfigError as error:
        assert str(error).split(":")[1].isdecimal()


def test_flags_alone_make_a_config():
    config = from_flags("--engine", "http://a", "--prefill", "http://p", "--decode", "http://d", "--tokenizer", "x/y")
    (model,) = config.models
    assert (model.name, model.tokenizer) == (None, "x/y")
    assert [(i.url, i.role) for i in model.instances] == [
        ("http://a", None),
        ("http://p", "prefill"),
        ("http://d", "decode"),
    ]


def test_flags_win_over_the_file(tmp_path):
    (tmp_path / "f.yaml").write_text(CLEAN)
    config = from_flags("--config", tmp_path / "f.yaml", "--port", 1234, "--engine", "http://b")
    assert config.listen == Listen(port=1234, routing_headers=False)
    assert len(config.models[0].instances) == 2


def test_check_exits_with_2_and_names_the_flag_or_the_file(tmp_path, capsys):
    assert main(["check", "--engine", "http://a", "--policy", "roundrobin"]) == 2
    assert (
        capsys.readouterr().err
        == '--policy: scheduler.policy: unknown value "roundrobin"; did you mean "round_robin"?\n'
    )
    assert main(["check", "--config", str(tmp_path / "f.yaml")]) == 2
    assert "f.yaml: cannot read the file" in capsys.readouterr().err
    (tmp_path / "f.yaml").write_text(CLEAN)
    assert main(["check", "--config", str(tmp_path / "f.yaml")]) == 0


@pytest.mark.parametrize(
    ("url", "base"),
    [("http://[::1]:8000/v1/", "http://[::1]:8000"), ("https://Host/a/v1", "https://host:443/a")],
)
def test_a_url_has_one_spelling(url, base):
    assert base_url(url) == base


def test_a_reload_keeps_what_needs_a_restart_and_says_so():
    at_start, running = Config(listen=Listen(port=0)), Config(listen=Listen(port=4000))
    wanted = Config(listen=Listen(port=0, processes=3, max_body_bytes=5), scheduler=Scheduling(policy="round_robin"))
    config, deferred = plan_reload(at_start, running, wanted)
    assert (config.listen, config.scheduler) == (Listen(port=4000, max_body_bytes=5), wanted.scheduler)
    assert deferred == ["listen.processes"]


def test_a_reload_cannot_take_the_key_off_an_exposed_admin_port():
    exposed = Config(admin=Admin(host="0.0.0.0", api_key="k"))
    with pytest.raises(ConfigError, match="no key"):
        plan_reload(exposed, exposed, Config())
