"""An operator's slip is read as it was meant, or refused; it never opens a port."""

import json
from importlib import import_module
from pathlib import Path

import jsonschema_rs
import pytest
import yaml

from coordinator.config.document import read_document
from coordinator.config.errors import ConfigError
from coordinator.config.load import checked_config
from coordinator.config.reload import plan_reload
from coordinator.config.schema_cli import config_schema


def load(text, **environment):
    return checked_config(read_document(text.encode(), "f", environment), Path.cwd())


def with_key(key):
    return f"api_keys:\n  - name: chat\n    key: {json.dumps(key)}\n"


@pytest.mark.parametrize(
    "key",
    [
        *("$CHAT_KEY", "$KEY", "$chat_key", "$token", "sk-$CHAT_KEY", "$(X)", "${env:X}", "${X-y}", "${X:?unset}"),
        *("${X:=y}", "${X", "${A:-${B}}", "${A:-$B}", "{{.Values.key}}", "%CHAT_KEY%", "$env:X", "os.environ/X"),
        *("$apiKey", "$chatkey", "sk-$KEY", "env:CHAT_KEY", "env://KEY", "{CHAT_KEY}", "#{CHAT_KEY}#", "<CHAT_KEY>"),
        *("__CHAT_KEY__", "@CHAT_KEY@", "%(CHAT_KEY)s", "((CHAT_KEY))", "<your-api-key>", "<nil>", "${{secrets.X}}"),
        *("ENC[AES256_GCM,data:Zm9v]", "op://prod/chat/key", "vault:secret/chat#key", "ref+vault://chat"),
    ],
)
def test_a_variable_in_another_syntax_does_not_become_the_key(key):
    with pytest.raises(ConfigError, match=r"f:3: api_keys\[0\].key: this looks like a variable") as raised:
        load(with_key(key), token="t")
    assert key not in str(raised.value)


@pytest.mark.parametrize("text", ["admin: {api_key: $ADMIN_KEY}", "models: [{tokenizer: $MODEL_DIR}]"])
def test_nor_any_other_setting(text):
    with pytest.raises(ConfigError, match="looks like a variable"):
        load(text)


@pytest.mark.parametrize("key", ["pa$$word", "$2b$12$Xk9", "$ecretKey1", "a$B", "100%sure%", "x$", "$(!", "<b>", "@t@"])
def test_a_key_that_merely_holds_a_dollar_stays_as_it_is(key):
    assert load(with_key(key)).api_keys[0].key == key


def test_such_text_can_still_be_meant():
    assert load(with_key("${KEY}"), KEY="$CHAT_KEY").api_keys[0].key == "$CHAT_KEY"
    assert load(with_key("$${KEY}")).api_keys[0].key == "${KEY}"
    kwargs = load("models: [{chat_template_kwargs: {note: '$HOME_DIR {{ x }}'}}]").models[0].chat_template_kwargs
    assert kwargs == {"note": "$HOME_DIR {{ x }}"}


@pytest.mark.parametrize(
    "route",
    [
        *("/v1/chat/completions", "/v1/completions/", "/v1/messages", "/generate", "/health", "/v1/chat", "/v1/v1"),
        *("/v1/chat/completion", "/v1/messages/count_tokens", "/v2/rerank", "/version", "/get_server_info"),
    ],
)
def test_a_url_that_ends_in_a_route_is_refused_with_the_right_one(route):
    with pytest.raises(ConfigError, match='did you mean "http://a:1/team"'):
        load(f"models: [{{instances: [{{url: 'http://a:1/team{route}'}}]}}]")


@pytest.mark.parametrize("url", ["http://health", "http://a/v1", "http://a/models", "http://a/code-completions"])
def test_a_url_may_still_have_a_path(url):
    assert load(f"models: [{{instances: [{{url: '{url}'}}]}}]").models[0].instances[0].url == url


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("idle_timeout_seconds", *pair) for pair in [("30s", 30), ("5m", 300), ("250ms", 0.25), ("1h30m", 5400)]),
        ("idle_timeout_seconds", "1.5 Minutes", 90),
        *(("max_body_bytes", text, 64 << 20) for text in ["64MB", "64 MiB", "64Mi", "64m", "65536kb"]),
    ],
)
def test_durations_and_sizes_may_have_units(key, text, value):
    text = f"listen: {{{key}: {text}}}"
    assert getattr(load(text).listen, key) == value
    jsonschema_rs.validate(config_schema(), yaml.safe_load(text))


@pytest.mark.parametrize(
    "entry", ["idle_timeout_seconds: 1m30", "idle_timeout_seconds: 0s", "max_body_bytes: 5s", "port: 8k"]
)
def test_a_unit_that_does_not_fit_its_key_is_refused(entry):
    with pytest.raises(ConfigError, match=entry.partition(":")[0]):
        load(f"listen: {{{entry}}}")


def test_warn_means_warning():
    assert load("logging: {level: WARN}").logging.level == "warning"


@pytest.mark.parametrize("command", ["coordinator.conductor", "engine_adapters.npu_worker"])
def test_so_it_does_in_the_other_commands_flags(command, capsys):
    with pytest.raises(SystemExit) as ended:
        import_module(f"{command}.cli").main(["--log-level", "WARN", "--help"])
    assert ended.value.code == 0, capsys.readouterr().err


def test_a_block_size_has_a_bound():
    with pytest.raises(ConfigError, match="block_size: must be at most"):
        load(f"models: [{{instances: [{{url: 'http://a', block_size: {2**62}}}]}}]")


@pytest.mark.parametrize("rest", ["models: []", "api_keys:", "api_keys: []"])
def test_a_reload_removes_the_last_key_only_when_told_to(rest):
    keyed = load(with_key("k"))
    with pytest.raises(ConfigError, match=r"api_keys is gone.*listen\.allow_unauthenticated"):
        plan_reload(keyed, keyed, load(rest))
    assert plan_reload(keyed, keyed, load(rest + "\nlisten: {allow_unauthenticated: true}")).config.api_keys == ()


def test_the_same_holds_for_the_admin_key_on_loopback():
    keyed = load("admin: {api_key: k}")
    with pytest.raises(ConfigError, match=r"admin\.api_key is gone"):
        plan_reload(keyed, keyed, load("admin: {api_key: ${KEY:-}}"))
    assert plan_reload(keyed, keyed, load("admin: {allow_unauthenticated: true}")).config.admin.api_key is None


def test_a_reload_says_when_the_conductor_keeps_the_old_admin_key():
    old, new = (load(f"admin: {{api_key: {key}}}\nconductor: {{port: 9000}}") for key in "ab")
    assert plan_reload(old, old, new).deferred == ["admin.api_key on the conductor's port"]
