"""What a real vLLM handed to a chat template, on each of its chat routes."""

import json
from pathlib import Path

import pytest

from bench.record_dialect import LOOP_OVER_PARTS, SEEN
from engine_adapters.chat.dialects import dialect_name
from tests.tokenizer.families import byte_renderer

VECTORS = Path(__file__).parents[1] / "vectors" / "vllm_dialect.jsonl"
CASES = [json.loads(line) for line in VECTORS.read_bytes().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_template_sees_the_same_values_in_the_same_order(case):
    renderer = byte_renderer(LOOP_OVER_PARTS * case["parts"] + f"{{{{ {SEEN} }}}}")
    (rendered,) = renderer.render(case["route"], case["body"], dialect_name("vllm", case["version"]))
    assert rendered.text == case["seen"]
