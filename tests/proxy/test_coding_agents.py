"""The examples of docs/coding-agents.md, with requests shaped like those of Claude Code 2.1 and Codex 0.177."""

import re
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import pytest

from coordinator.config.errors import ConfigError
from coordinator.config.schema import ModelConfig
from coordinator.core.errors import RoutingError
from coordinator.ipc.front_end import Configure
from coordinator.routing.catalog import Catalog
from tests.proxy.wire import END, STREAM_HEAD, chunk, whole
from tests.support.config import load_config

PAGE = (Path(__file__).parents[2] / "docs" / "coding-agents.md").read_text()
KEY = "the-agents-key-0123456789"
MODEL = "qwen3-32b"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "additionalProperties": False}
CACHED = {"cache_control": {"type": "ephemeral"}}

CLAUDE_TURN = {
    "model": "claude-haiku-4-5",
    "system": [{"type": "text", "text": "You are an agent.", **CACHED}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "What does the note say?"}]},
        {"role": "system", "content": "# Environment", "output_config": {"effort": "medium"}},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "I should read it.", "signature": "92ca"},
                {"type": "tool_use", "id": "call_1", "name": "Read", "input": {"path": "note.txt"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": "Hi", **CACHED}]},
    ],
    "tools": [{"name": "Read", "input_schema": SCHEMA}, {"name": "Later", "input_schema": {}, "defer_loading": True}],
    "metadata": {"user_id": "{}"},
    "max_tokens": 16384,
    "thinking": {"type": "adaptive", "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "medium"},
    "stream": True,
}
CODEX_TURN = {
    "instructions": "You are an agent.",
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "What does the note say?"}]},
        {"type": "function_call", "name": "exec_command", "arguments": "{}", "call_id": "call_1"},
        {"type": "function_call_output", "call_id": "call_1", "output": "Hi"},
    ],
    "tools": [
        {"type": "function", "name": "exec_command", "strict": False, "parameters": SCHEMA},
        {
            "type": "namespace",
            "name": "goals",
            "description": "",
            "tools": [{"type": "function", "name": "get", "parameters": SCHEMA}],
        },
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "01a2c93f",
    "stream": True,
}


def example(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture
async def fleet(rig, tmp_path):
    """The page's config, with the rig's engines for its instances."""
    (tmp_path / "fleet.yaml").write_text(example("yaml"))
    config = load_config(tmp_path / "fleet.yaml", {"FLEET_KEY": KEY})
    (model,) = config.models
    await rig.start(*[{"model": model.name, "served_names": ("Qwen/Qwen3-32B",)}] * len(model.instances))
    config = msgspec.structs.replace(config, conductor=rig.config.conductor)
    rig.proxy.configure(Configure(0, config, [msgspec.structs.replace(model, tokenizer="t")], rig.instances, {}))
    await rig.proxy.core.prompts.wait_for_tokenizer(model.name)
    rig.client.headers["authorization"] = f"Bearer {KEY}"
    return rig


async def assert_turn_is_served(fleet, url, body, last_event):
    event = b'event: %b\ndata: {"type":"%b"}\n\n' % (last_event, last_event)
    fleet.scripts = [[STREAM_HEAD, chunk(event), END]]
    address = urlsplit(url)
    assert address.port == fleet.proxy.core.config.listen.port
    reply = await fleet.client.post(address.path, params=address.query, json=body)
    assert (reply.status_code, reply.content) == (200, event)
    assert fleet.requests[-1].items() >= (body | {"model": "Qwen/Qwen3-32B"}).items()
    assert (fleet.last_record().model, reply.headers["x-kv-reason"]) == (MODEL, "cold")
    return reply


async def test_claude_code_is_served_under_an_alias_and_told_its_request_id(fleet):
    variables = dict(re.findall(r"export (\w+)=(.*)", example("sh")))
    assert variables["ANTHROPIC_AUTH_TOKEN"] == "$FLEET_KEY"
    url = variables["ANTHROPIC_BASE_URL"] + "/v1/messages?beta=true"
    reply = await assert_turn_is_served(fleet, url, CLAUDE_TURN, b"message_stop")
    assert reply.headers["request-id"] == fleet.last_record().request_id
    refused = await fleet.client.post("/v1/messages/count_tokens", json={"model": "gemini"})
    assert (refused.status_code, refused.headers["request-id"]) == (404, refused.headers["x-request-id"])
    assert (await fleet.client.get("/v1/models/claude-opus-4-1")).json()["id"] == MODEL


async def test_codex_is_served_and_its_prompt_is_counted_without_an_engine(fleet):
    settings = tomllib.loads(example("toml"))
    provider = settings["model_providers"][settings["model_provider"]]
    assert provider["env_key"] == "FLEET_KEY"
    body = CODEX_TURN | {"model": settings["model"]}
    await assert_turn_is_served(fleet, f"{provider['base_url']}/{provider['wire_api']}", body, b"response.completed")
    placed_tokens = fleet.last_record().prompt_tokens
    reply = await fleet.client.post("/v1/responses/input_tokens", json=body)
    assert reply.json() == {"object": "response.input_tokens", "input_tokens": placed_tokens}
    assert len(fleet.requests) == 1


@pytest.mark.parametrize("path", ["/v1/responses/compact", "/v1/responses/input_tokens"])
async def test_the_routes_beside_responses_go_to_the_holder_of_an_earlier_one(fleet, path):
    fleet.scripts = [whole({"id": "resp_1"}), whole({"ok": True}), whole({"detail": "Method Not Allowed"}, 405)]
    first = await fleet.client.post("/v1/responses", json={"input": "Hi"})
    body = {"model": "gpt-5", "input": "More", "previous_response_id": "resp_1"}
    served, lacking = [await fleet.client.post(path, json=body) for _ in range(2)]
    assert (served.json(), served.headers["x-kv-instance"]) == ({"ok": True}, first.headers["x-kv-instance"])
    assert served.headers["x-kv-reason"] == "previous_response"
    assert (lacking.status_code, f"does not have {path}" in lacking.json()["error"]["message"]) == (404, True)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ({"input": 5}, '"input" must be a string or a list'),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "its media"),
    ],
)
async def test_a_prompt_that_nobody_can_count_is_refused_with_the_cause(fleet, body, why):
    fleet.scripts = [whole({"detail": "Method Not Allowed"}, 405)]
    reply = await fleet.client.post("/v1/responses/input_tokens", json=body)
    assert (reply.status_code, why in reply.json()["error"]["message"]) == (404, True)


async def test_a_turn_that_builds_on_a_stored_response_counts_its_whole_prompt(fleet):
    usage = {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 960}, "output_tokens": 1}
    fleet.scripts = [whole({"id": "resp_2", "object": "response", "usage": usage})]
    await fleet.client.post("/v1/responses", json={"input": "More", "previous_response_id": "resp_1"})
    fleet.proxy.requests.reporter.flush()
    series = fleet.proxy.metrics.of(MODEL)
    assert (series.reported_cached._value.get(), series.reported_prompt._value.get()) == (960, 1000)


def test_a_real_name_beats_an_alias_and_an_alias_a_pattern():
    big = ModelConfig(name="big", aliases=("claude-*", "small", "o?[1m]*"))
    catalog = Catalog([big, ModelConfig(name="small", aliases=("claude-haiku-4-5", "*-mini"))])
    names = {"small": "small", "claude-haiku-4-5": "small", "claude-mini": "big", "o-mini": "small", "o?[1m]": "big"}
    assert {name: catalog.resolve(name)[0] for name in names} == names
    for unknown in ("o31", "Claude-3", "a claude-3", "claude-" + "x" * 300):
        with pytest.raises(RoutingError, match="does not exist"):
            catalog.resolve(unknown)


@pytest.mark.parametrize(("allowed", "statuses"), [(MODEL, (200, 200)), ("other", (403, 404))])
async def test_an_alias_is_allowed_to_the_keys_that_may_use_its_model(fleet, allowed, statuses):
    config = fleet.proxy.core.config
    config = msgspec.structs.replace(config, api_keys=(msgspec.structs.replace(config.api_keys[0], models=(allowed,)),))
    models = [msgspec.structs.replace(config.models[0], tokenizer="t")]
    fleet.proxy.configure(Configure(1, config, models, fleet.instances, {}))
    fleet.scripts = [whole({"id": "resp_1"})]
    turn = await fleet.client.post("/v1/responses", json={"model": "gpt-5", "input": "Hi"})
    assert (turn.status_code, (await fleet.client.get("/v1/models/gpt-5")).status_code) == statuses


def test_an_alias_among_a_keys_models_is_refused(tmp_path):
    keys = f"api_keys: [{{name: t, key: {KEY}, models: [x]}}]"
    (tmp_path / "fleet.yaml").write_text(f"models: [{{name: a, aliases: [x]}}]\n{keys}")
    with pytest.raises(ConfigError, match='"x" is an alias; write "a"'):
        load_config(tmp_path / "fleet.yaml")


def test_an_alias_of_two_models_is_refused(tmp_path):
    (tmp_path / "fleet.yaml").write_text("models: [{name: a, aliases: [x]}, {name: b, aliases: [x]}]")
    with pytest.raises(ConfigError, match="alias"):
        load_config(tmp_path / "fleet.yaml")
