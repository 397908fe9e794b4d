import asyncio
import json
import socket

import openai
import pytest

from engine_adapters.npu_worker.api import exchange
from engine_adapters.npu_worker.api.options import refuse_unsupported
from engine_adapters.npu_worker.engine import InvalidRequest, WorkerError
from tests.npu_worker.driving import Worker
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Name one colour of the rainbow."}]


@pytest.fixture(scope="module")
def worker(smol_tokenizer):
    with Worker.timed(smol_tokenizer, "--dp-size", 2, "--max-model-len", 400) as worker:
        yield worker


@pytest.fixture(scope="module")
def recorded(vectors):
    return json.loads((vectors / "vllm_http.json").read_text())


def test_the_openai_client_gets_one_reply_streamed_or_not(worker, script, tokenizer, recorded):
    prompt = json.loads(recorded["tokenize_chat"]["body"])["tokens"]
    expected = tokenizer.decode(script.continuation(prompt, 5))
    with openai.OpenAI(base_url=f"{worker.url}/v1", api_key="none") as client:
        ask = {"model": "m", "messages": MESSAGES, "max_completion_tokens": 5}
        whole = client.chat.completions.create(**ask, logprobs=True, top_logprobs=1)
        *chunks, last = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
        completion = client.completions.create(model="m", prompt=prompt, max_tokens=5, logprobs=1)
    assert whole.choices[0].message.content == completion.choices[0].text == expected
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert "".join(entry.token for entry in whole.choices[0].logprobs.content) == expected
    assert "".join(completion.choices[0].logprobs.tokens) == expected
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == "length"
    assert (last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == (42, 36)
    assert worker.complete("/tokenize", messages=MESSAGES)["tokens"] == prompt


def test_each_rank_has_its_own_cache(worker):
    def cached(rank):
        reply = worker.complete(prompt=list(range(500, 513)), max_tokens=1, headers={"X-data-parallel-rank": rank})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(rank) for rank in "1101"] == [0, 12, 0, 12]
    assert worker.complete("/reset_prefix_cache") == {"success": True}
    assert cached("1") == 0


def test_batches_and_n(worker, script):
    prompts = [[5, 6, 7], [8, 9]]
    reply = worker.complete(prompt=prompts, n=2, max_tokens=3, return_token_ids=True, headers={"X-Request-Id": "r"})
    expected = [script.continuation(prompt, 3) for prompt in prompts for _ in range(2)]
    assert [choice["token_ids"] for choice in reply["choices"]] == expected
    assert (reply["id"], reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == ("cmpl-r", 5, 12)
    streamed = [[] for _ in expected]
    for event in worker.events(prompt=prompts, n=2, max_tokens=3, return_token_ids=True):
        streamed[event["choices"][0]["index"]] += event["choices"][0]["token_ids"]
    assert streamed == expected


def test_generate_sends_everything_so_far(worker, script):
    words = script.continuation([5, 6, 7], 3)
    events = worker.events("/generate", input_ids=[5, 6, 7], sampling_params={"max_new_tokens": 3})
    assert [event["output_ids"] for event in events] == [words[:1], words[:2], words]
    assert events[-1]["meta_info"]["finish_reason"] == {"type": "length", "length": 3}
    (item,) = worker.complete("/generate", input_ids=[[5, 6, 7]], sampling_params={"max_new_tokens": 3})
    assert item["text"] == events[-1]["text"]


def test_a_long_reply_arrives_whole(worker, script):
    (choice,) = worker.complete(prompt=[5], max_tokens=200, return_token_ids=True)["choices"]
    assert choice["token_ids"] == script.continuation([5], 200)


def test_a_stop_string_ends_the_request(worker):
    text = worker.complete(prompt="Stop", max_tokens=8)["choices"][0]["text"]
    (choice,) = worker.complete(prompt="Stop", max_tokens=200, stop=text[12:20])["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text[:12], "stop")
    eventually(worker.idle)


def test_discovery(worker, smol_tokenizer):
    (model,) = worker.http.get("/v1/models").json()["data"]
    assert (model["id"], model["owned_by"], model["root"]) == ("m", "npu_worker", str(smol_tokenizer))
    assert worker.http.get("/worker_info").json().keys() == {
        "role",
        "handoff",
        "group",
        "tokenizer",
        "started",
        "max_running",
    }
    assert worker.metric("vllm:cache_config_info", block_size="4", kv_cache_size_tokens="256") == 2


def test_metrics_have_vllms_names(worker, recorded):
    def names(page):
        return {line.partition("{")[0] for line in page.splitlines() if line.startswith("vllm:")}

    assert names(worker.http.get("/metrics").text) <= names(recorded["metrics"]["body"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"prompt": [1] * 400}, 400, "maximum context length is 400"),
        ({"prompt": [1] * 257}, 400, "KV cache holds 256"),
        ({"max_tokens": 400}, 400, "max_tokens is 400"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [[1], [10**30]]}, 400, "token ids"),
        ({"prompt": [-1]}, 400, "token ids"),
        ({"prompt": None}, 400, "prompt"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"temperature": "nan"}, 400, "temperature"),
        ({"top_p": 0}, 400, "top_p"),
        ({"n": 10**6}, 400, "$.n"),
        ({"stop": [""]}, 400, "stop"),
        ({"logit_bias": {"999999": 1}}, 400, "logit_bias"),
        ({"cache_salt": 5}, 400, "cache_salt"),
        ({"model": "other"}, 404, "other"),
    ],
)
def test_bad_requests_are_refused_at_once(worker, body, status, cause, stream):
    reply = worker.post(**{"prompt": "a", "stream": stream} | body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, status)
    assert cause in reply.json()["error"]["message"]
    assert worker.idle()


@pytest.mark.parametrize("path", ["/v1/completions", CHAT, "/generate", "/tokenize"])
def test_malformed_bodies_get_400(worker, path):
    for content in (b"", b"{", b"[]", b"{}", b'{"a": "\xff"}', b'{"a":' + b"[" * 100_000):
        assert worker.http.post(path, content=content).status_code == 400, content[:20]


async def test_a_body_that_never_ends_gets_408(monkeypatch):
    monkeypatch.setattr(exchange, "UPLOAD_SECONDS", 0.01)
    with pytest.raises(WorkerError, match="did not arrive") as refusal:
        await exchange.Exchange({}, asyncio.Event().wait, None).read_json()
    assert refusal.value.status == 408


@pytest.mark.parametrize(
    "option", [{"prompt_logprobs": 0}, {"bad_words": ["a"]}, {"allowed_token_ids": [1]}, {"lora_path": "a"}]
)
def test_an_option_that_would_change_the_answer_is_not_ignored(option):
    refuse_unsupported(dict.fromkeys(option))
    with pytest.raises(InvalidRequest, match=next(iter(option))):
        refuse_unsupported(option)


def test_a_rank_that_does_not_exist(worker, recorded):
    reply = worker.post(prompt="a", headers={"X-data-parallel-rank": "2"})
    assert reply.json() == json.loads(recorded["error_rank_out_of_range"]["body"])


def open_request(worker, **body):
    content = json.dumps(body).encode()
    client = socket.create_connection(("127.0.0.1", worker.port))
    client.sendall(
        b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%b" % (len(content), content)
    )
    return client


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["--prefill-base-seconds", "--decode-step-seconds"])
def test_a_client_that_leaves_is_aborted_and_a_full_queue_gets_429(smol_tokenizer, phase, stream):
    with Worker.timed(smol_tokenizer, phase, 3600, "--max-num-seqs", 1, "--max-queued", 1) as worker:
        with open_request(worker, prompt="running", stream=stream):
            eventually(lambda: worker.metric("vllm:num_requests_running") == 1)
            with open_request(worker, prompt="queued", stream=stream):
                eventually(lambda: worker.metric("vllm:num_requests_waiting") == 1)
                assert worker.post(prompt="refused").status_code == 429
                assert worker.complete("/reset_prefix_cache") == {"success": False}
            eventually(lambda: worker.metric("vllm:num_requests_waiting") == 0)
        eventually(worker.idle)
        assert worker.metric("vllm:request_success_total", finished_reason="abort") == 2


def test_an_api_key_guards_inference_but_not_probes(smol_tokenizer):
    with Worker.timed(smol_tokenizer, "--api-key", "k") as worker:
        assert worker.post(prompt="a").status_code == worker.post("/reset_prefix_cache").status_code == 401
        for given, status in ("Bearer k", 200), ("bearer k", 200), ("Bearer K", 401), ("Basic k", 401), ("k", 401):
            assert worker.post(prompt="a", headers={"authorization": given}).status_code == status
        assert worker.idle()
