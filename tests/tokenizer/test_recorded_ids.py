"""The ids that real engines computed."""

import copy
import hashlib
import json
import shutil
from pathlib import Path

import pytest

from coordinator.config.schema import ModelConfig
from coordinator.tokenizer.model import ModelTokenizer
from coordinator.tokenizer.prompt import TokenizeError
from engine_adapters.chat.dialects import dialect_name

VECTORS = Path(__file__).parents[1] / "vectors"
V4_CASES = [json.loads(line) for line in (VECTORS / "dsv4_chat.jsonl").read_bytes().splitlines()]
PROFILES = ["vllm-0.35.0", "vllm-0.23.0", "sglang-0.5.21-preview", "sglang-0.5.21-official", "sglang-1.0.1-approx"]


@pytest.fixture(scope="session")
def dsv4_official(dsv4_tokenizer, tmp_path_factory):
    folder = shutil.copytree(dsv4_tokenizer, tmp_path_factory.mktemp("official") / "model")
    (folder / "encoding").mkdir()
    (folder / "encoding" / "encoding_dsv4.py").write_text(
        "raise SystemExit('this file must be read, not run')\n"
        "REASONING_EFFORT_PROMPTS: dict = {'low': '', 'high': 'a', 'max': 'b'}\n"
        "DEFAULT_REASONING_EFFORT = 'low'\n"
    )
    return ModelTokenizer.load(ModelConfig(tokenizer=str(folder)))


def test_a_live_vllm_session(smol):
    lines = map(json.loads, (VECTORS / "vllm_live.jsonl").read_bytes().splitlines())
    requests = [line for line in lines if line["kind"] == "request"]
    assert len(requests) == 49
    for request in requests:
        route = "chat" if "chat" in request["path"] else "completions"
        (prompt,) = smol.encode(route, request["body"], dialect_name("vllm", "0.32.0"))
        assert prompt.token_ids() == request["prompt_token_ids"], request["note"]
        assert (prompt.tokens, prompt.complete) == (request["usage"]["prompt_tokens"], True)


def test_a_live_sglang_under_a_template_that_prints_tools(smol_tokenizer):
    tokenizer = ModelTokenizer.load(
        ModelConfig(tokenizer=str(smol_tokenizer), chat_template=str(VECTORS / "tools.jinja"))
    )
    cases = [json.loads(line) for line in (VECTORS / "sglang_prompts.jsonl").read_bytes().splitlines()]
    assert len(cases) == 23
    for case in cases:
        (prompt,) = tokenizer.encode(case["route"], case["body"], dialect_name("sglang", "0.5.23"))
        assert prompt.token_ids() == case["ids"], case["body"]


@pytest.mark.parametrize("profile", PROFILES)
def test_deepseek_v4(profile, request):
    tokenizer = request.getfixturevalue("dsv4_official" if profile.endswith("official") else "dsv4")
    dialect = dialect_name(*profile.split("-")[:2])
    wrong = []
    for case in V4_CASES:
        body = copy.deepcopy(case["request"])
        try:
            ids = tokenizer.encode("chat", body, dialect)[0].token_ids()
            digest = hashlib.sha256(",".join(map(str, ids)).encode()).hexdigest()
        except TokenizeError:
            digest = None
        assert body == case["request"]
        if digest != case["expected"][profile].get("ids_sha256"):
            wrong.append(case["name"])
    # SGLang's native library refuses one request that we render. A refused request has no ids to get wrong.
    assert wrong == (["tools_key_order_and_missing_fields"] if profile.endswith("approx") else [])
