import json
import os
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from coordinator.demo.launch import Server, free_ports
from engine_adapters.npu_worker.engine import (
    DuplicateRequest,
    Engine,
    InvalidRequest,
    Quotas,
    Request,
    Sampling,
    Settings,
    SetupError,
)
from engine_adapters.npu_worker.mindie import rank
from engine_adapters.npu_worker.mindie.config import find_config
from tests.npu_worker.mindie import fake_llm_manager as fake
from tests.support.client import CHAT, Call, request_body
from tests.support.waiting import eventually


@pytest.fixture
def settings(smol_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llm_manager_python", fake)
    monkeypatch.setattr(fake, "managers", [])
    monkeypatch.setenv("MIES_CONFIG_JSON_PATH", str(tmp_path / "config.json"))

    def make(devices=((0, 1),), **more):
        backend = {"npuDeviceIds": devices, "ScheduleConfig": {}, "ModelDeployConfig": {"maxSeqLen": 4000}}
        (tmp_path / "config.json").write_text(json.dumps({"BackendConfig": backend}), "utf-8-sig")
        return Settings(model=str(smol_tokenizer), backend="mindie", **more)

    yield make
    assert all(manager.is_shut_down and not manager.faults for manager in fake.managers)


@pytest.fixture
def engine(settings):
    with Engine(settings()) as engine:
        yield engine


@pytest.fixture
def mindie(engine):
    return fake.managers[0]


def request(name="a", last=100, max_tokens=3, temperature=0, **sampling):
    return Request(name, [7, last], Sampling(max_tokens=max_tokens, temperature=temperature, **sampling))


def test_concurrent_requests_each_get_their_own_tokens(engine):
    with ThreadPoolExecutor(16) as threads:
        requests = [request(str(n), 100 * n, 30) for n in range(1, 33)]
        for sent, output in zip(requests, threads.map(engine.generate, requests), strict=True):
            last = sent.prompt_token_ids[-1]
            assert (output.token_ids, output.finish_reason) == (list(range(last + 1, last + 31)), "length")
            assert output.text and output.logprobs is None
    assert engine.in_progress == 0


def test_the_command_serves_one_model_instance_as_each_rank(settings, tmp_path, pytestconfig):
    (tmp_path / "llm_manager_python.py").write_text(f"from {fake.__name__} import *")
    port, model = free_ports(), settings(devices=[[0], [1]]).model
    flags = ["--model", model, "--backend", "mindie", "--dp-size", 2, "--port", port]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, pytestconfig.rootpath)))}
    with Server.module("engine_adapters.npu_worker", *flags, env=environment) as worker:
        worker.wait_ready(f"http://127.0.0.1:{port}/health")
        for pin in "01":
            body = request_body(CHAT, model, "Hello", max_tokens=5, stream=True, logprobs=True, top_logprobs=2)
            reply = Call(f"http://127.0.0.1:{port}", CHAT, body, {"x-data-parallel-rank": pin}).finish()
            assert (reply.error, reply.finish_reasons, reply.usage["completion_tokens"]) == (None, ["length"], 5)
        worker.process.terminate()
        assert worker.process.wait(30) == 0, worker.output()


def test_ranks_import_nothing_from_the_working_directory(settings, tmp_path, pytestconfig, monkeypatch):
    (tmp_path / "llm_manager_python.py").write_text(f"from {fake.__name__} import *")
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "msgspec.py").write_text("raise SystemExit('a file of the user was imported')")
    port, model = free_ports(), settings(devices=[[0], [1]]).model
    flags = ["--model", model, "--backend", "mindie", "--dp-size", 2, "--port", port]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, pytestconfig.rootpath)))}
    monkeypatch.chdir(tmp_path / "work")
    # With -P the worker itself looks for modules as the installed command does.
    with Server(sys.executable, "-P", "-m", "engine_adapters.npu_worker", *flags, env=environment) as worker:
        worker.wait_ready(f"http://127.0.0.1:{port}/health")
        assert "a file of the user" not in worker.output()


def test_sampling_settings_become_tensors_and_logprobs_come_back(engine, mindie):
    mindie.tokens_per_step = 2
    sampling = {"temperature": 0.5, "top_p": 0.75, "top_k": 40, "seed": -1, "presence_penalty": 1.5, "logprobs": 2}
    output = engine.generate(request(**sampling))
    assert mindie.received[0].inputs == {
        "INPUT_IDS": [7, 100],
        "DO_SAMPLE": [True],
        "IGNORE_EOS": [False],
        "TEMPERATURE": [0.5],
        "TOP_P": [0.75],
        "TOP_K": [40],
        "SEED": [2**64 - 1],
        "REPETITION_PENALTY": [1],
        "FREQUENCY_PENALTY": [0],
        "PRESENCE_PENALTY": [1.5],
        "LOGPROBS": [True],
        "TOP_LOGPROBS": [2],
    }
    assert [(each.logprob, each.top) for each in output.logprobs] == [
        (-0.5, [(token, -0.5), (token + 1, -1.5)]) for token in (101, 102, 103)
    ]
    engine.generate(request())
    assert mindie.received[1].inputs["DO_SAMPLE"] == [False] and "TEMPERATURE" not in mindie.received[1].inputs


def test_requests_end_at_their_limits_whatever_mindie_does(engine, mindie):
    mindie.tokens_per_step, mindie.obeys_limit = 4, False
    for sent, expected in [
        (request(last=0, max_tokens=50), ([1, 2], "stop")),
        (request(last=0, ignore_eos=True), ([1, 2, 3], "length")),
        (request(max_tokens=50, stop_token_ids=(106,)), ([101, 102, 103, 104, 105, 106], "stop")),
    ]:
        output = engine.generate(sent)
        assert (output.token_ids, output.finish_reason) == expected
    eventually(lambda: not mindie.running)


def test_an_id_is_refused_in_flight_and_free_after_a_stop_or_a_refusal(engine, mindie):
    mindie.tokens_per_step, outputs = 0, queue.Queue()
    engine.submit(request(), outputs.put)
    eventually(lambda: mindie.running)
    with pytest.raises(DuplicateRequest):
        engine.submit(request(), outputs.put)
    eventually(lambda: engine.quotas() == Quotas(blocks=63, slots=7, tokens=900))
    assert engine.stop("a") and outputs.get(timeout=30).finish_reason == "abort"
    mindie.refusal = "queue is full"
    assert "queue is full" in engine.generate(request()).error
    eventually(lambda: not mindie.running)
    mindie.refusal, mindie.tokens_per_step = None, 1
    assert engine.generate(request()).token_ids == [101, 102, 103]


def test_a_stop_that_overtakes_its_request_is_repeated(engine, mindie):
    mindie.enqueues, mindie.tokens_per_step = False, 0
    engine.submit(request(), lambda output: None)
    eventually(lambda: mindie.received)
    engine.stop("a")
    eventually(lambda: mindie.stopped)
    mindie.enqueues = True
    eventually(lambda: len(mindie.stopped) == 2 and not mindie.running)


def test_a_request_that_mindie_never_takes_times_out_and_is_withdrawn(engine, mindie, monkeypatch):
    with mindie._lock, monkeypatch.context() as patch:
        patch.setattr(rank, "ACKNOWLEDGEMENT_SECONDS", 0.05)
        assert "did not take the request" in engine.generate(request()).error
    engine.generate(request(last=200))
    assert [each.inputs["INPUT_IDS"] for each in mindie.received] == [[7, 200]]


@pytest.mark.parametrize(("code", "reason"), [("3", "execution error"), ("4", "illegal input"), ("42", "'42'")])
def test_a_finish_code_becomes_an_error_in_words(engine, mindie, code, reason):
    mindie.fail_with = code
    output = engine.generate(request())
    assert output.finish_reason == "error" and reason in output.error


def test_what_mindie_cannot_do_is_refused_at_once(engine, mindie):
    for sent, message in [(request(min_p=0.1), "min_p"), (request(max_tokens=3999), "context length is 4000")]:
        with pytest.raises(InvalidRequest, match=message):
            engine.generate(sent)
    assert engine.in_progress == 0 and not mindie.received


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"devices": [[99]]}, "did not start: device 99 does not exist"),
        ({"devices": [0]}, r"config.json: .*npuDeviceIds\[0\]"),
        ({"devices": []}, "no devices for rank 0"),
        ({"role": "prefill"}, "leave out --role"),
        ({"mindie_config": "missing.json"}, "cannot read MindIE's config missing.json"),
    ],
)
def test_a_bad_setup_is_one_line(settings, changes, message):
    with pytest.raises(SetupError, match=message):
        Engine(settings(**changes)).start()


def test_a_missing_module_says_what_to_install(settings, monkeypatch):
    for name in ("llm_manager_python", "llm_manager_python_api_demo.llm_manager_python"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(SetupError, match="needs MindIE-LLM and CANN"):
        Engine(settings())


def test_the_config_is_looked_up_in_order():
    environment = {"MIES_CONFIG_JSON_PATH": "a.json", "MINDIE_LLM_HOME_PATH": "b", "MIES_INSTALL_PATH": "c"}
    assert find_config("given.json", environment) == Path("given.json")
    for name, expected in zip(list(environment), ("a.json", "b/conf/config.json", "c/conf/config.json"), strict=True):
        assert find_config(None, environment) == Path(expected)
        del environment[name]
    with pytest.raises(SetupError, match="--mindie-config"):
        find_config(None, environment)
