"""What the real engines handed to a chat template, on each of their chat routes."""

import copy
import json
from pathlib import Path

import pytest

from bench.record_dialect import LOOP_OVER_PARTS, SEEN
from bench.renderers.__main__ import digest
from bench.renderers.models import OWN_TEMPLATES, renderer_for
from engine_adapters.chat.dialects import dialect_name
from engine_adapters.chat.probes import tokenize_body
from tests.engine_adapters.recorded import RELEASES, accepted_requests
from tests.tokenizer.families import byte_renderer

VECTORS = Path(__file__).parents[1] / "vectors" / "vllm_dialect.jsonl"
CASES = [json.loads(line) for line in VECTORS.read_bytes().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_template_sees_the_same_values_in_the_same_order(case):
    renderer = byte_renderer(LOOP_OVER_PARTS * case["parts"] + f"{{{{ {SEEN} }}}}")
    (rendered,) = renderer.render(case["route"], case["body"], dialect_name("vllm", case["version"]))
    assert rendered.text == case["seen"]


@pytest.mark.parametrize("template", OWN_TEMPLATES)
@pytest.mark.parametrize("release", RELEASES)
def test_agents_requests_get_the_ids_of_the_engines_own_renderers(release, template):
    renderer, dialect = renderer_for(template, OWN_TEMPLATES[template]), dialect_name(*release.split(), True)
    for at, route, body, expected in accepted_requests(release, template):
        sent = copy.deepcopy(body)
        assert digest(renderer.encode(route, body, dialect)[0]) == expected, f"{route} #{at}"
        assert body == sent


def test_vllms_tokenize_is_given_what_it_would_ignore_in_a_form_that_it_reads():
    renderer, dialect = renderer_for("as-strings", OWN_TEMPLATES["as-strings"]), dialect_name("vllm", "0.32.0")
    chats = [case for case in accepted_requests("vllm 0.32.0", "as-strings") if case[1] == "chat"]
    assert any("reasoning_effort" in body for _, _, body, _ in chats)
    for at, route, body, expected in chats:
        asked = copy.deepcopy(tokenize_body(route, body, dialect))
        asked.pop("reasoning_effort", None)
        for message in asked["messages"]:
            message.pop("reasoning_content", None)
        assert digest(renderer.encode("chat", asked, dialect)[0]) == expected, f"#{at}"
