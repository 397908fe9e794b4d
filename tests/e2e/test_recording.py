"""What `serve` records is enough to simulate the traffic again, and a file that is cut short stops no traffic."""

import json

import pytest

from coordinator.simulate.trace import read_traces
from tests.support.client import CHAT, MESSAGES, prose, request_body
from tests.support.serving import Coordinator, model_of
from tests.support.vllm import Vllm
from tests.support.waiting import eventually

KEY = {"authorization": "Bearer search-key"}


@pytest.fixture(scope="module")
def fleet(smol_tokenizer, tmp_path_factory):
    trace = tmp_path_factory.mktemp("recording") / "trace.jsonl"
    settings = {"telemetry": {"trace_file": str(trace)}, "api_keys": [{"name": "search", "key": "search-key"}]}
    with Vllm(smol_tokenizer) as engine, Coordinator(models=[model_of(engine)], **settings) as coordinator:
        yield coordinator.wait_serving(engine), engine, trace


def test_streams_are_recorded_with_their_length_team_and_model(fleet):
    coordinator, engine, trace = fleet
    for path, tokens, stream in ((CHAT, 5, False), (CHAT, 9, True), (MESSAGES, 13, True)):
        body = request_body(path, engine.model, prose(50), tokens, stream=stream)
        body.pop("stream_options", None)
        assert coordinator.post(path, body, KEY).status == 200
    eventually(lambda: trace.read_text().count("\n") == 3)
    requests, warnings = read_traces([trace], model=engine.model)
    assert ([(each.output_tokens, each.team) for each in requests], warnings) == (
        [(5, "search"), (9, "search"), (13, "search")],
        [],
    )
    assert json.loads(trace.read_text().splitlines()[0])["version"] == 2


def test_a_reload_without_models_drains_nothing_until_the_file_says_that_it_means_to(fleet):
    coordinator, engine, _ = fleet
    for models in (None, [{"name": engine.model}]):
        coordinator.reload(models=models)
        assert (coordinator.state(engine), coordinator.metric("config_reload_failed")) == ("serving", 1)
    assert "models is gone" in coordinator.log()
    coordinator.reload(models=[])
    eventually(lambda: not coordinator.instances())
