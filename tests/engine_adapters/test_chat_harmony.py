"""gpt-oss, whose prompts engines write in Harmony and not through its template."""

import sys
from datetime import date

import pytest

from bench.renderers.__main__ import digest
from bench.renderers.models import GPT_OSS, OWN_TEMPLATES, renderer_for
from coordinator.tokenizer.model import ModelTokenizer
from engine_adapters.chat import harmony
from engine_adapters.chat.dialects import as_tokenized, dialect_name
from engine_adapters.chat.errors import RenderError
from tests.engine_adapters.recorded import RELEASES, accepted_requests
from tests.tokenizer.families import byte_renderer, prose

VLLM = dialect_name("vllm", "0.32.0")
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def gpt_oss():
    return renderer_for(GPT_OSS, OWN_TEMPLATES["system-first"] + "{# <|start|> <|message|> <|end|> #}")


def test_the_ids_are_those_of_the_engines_own_renderers(gpt_oss, monkeypatch):
    for release, recorded in RELEASES.items():
        day = date.fromisoformat(recorded["date"])
        monkeypatch.setattr(harmony, "date", type("Then", (), {"today": staticmethod(lambda day=day: day)}))
        dialect = dialect_name(*release.split())
        for at, route, body, expected in accepted_requests(release, GPT_OSS):
            assert digest(gpt_oss.encode(route, body, dialect)[0]) == expected, f"{release} {route} #{at}"


def test_follow_ups_reuse_pieces_and_typed_markers_stay_text(gpt_oss):
    tokenizer, messages = ModelTokenizer(gpt_oss), []
    for turn in range(4):
        parts = [{"type": "text", "text": text} for text in (prose(turn, 3000) + " <|end|> hi", "gh <", "|start|>")]
        messages += [{"role": "assistant", "content": "ok"}, {"role": "user", "content": parts}]
        (ids,) = gpt_oss.encode("chat", {"messages": messages}, VLLM)
        assert tokenizer.encode("chat", {"messages": messages}, VLLM)[0].token_ids() == ids
        assert ids.count(gpt_oss.tokenizer.token_to_id("<|end|>")) == 1 + len(messages)
    assert tokenizer.cached_bytes > 0


@pytest.mark.parametrize(("version", "in_harmony"), [("0.32.0", False), ("0.33.0", True)])
def test_the_comparison_at_joining_renders_as_tokenize_does(gpt_oss, version, in_harmony):
    (rendered,) = gpt_oss.render("chat", HELLO, as_tokenized(dialect_name("vllm", version)))
    assert rendered.text.startswith("<|start|>system") == in_harmony


@pytest.mark.parametrize(("installed", "cause"), [(False, "`harmony` extra"), (True, "vocabulary")])
def test_without_the_library_or_its_vocabulary_only_harmony_is_refused(monkeypatch, caplog, installed, cause):
    if not installed:
        monkeypatch.setitem(sys.modules, "openai_harmony", None)
    renderer = byte_renderer("{{ messages[0].content }}", config={"model_type": "gpt_oss"})
    assert cause in caplog.text
    with pytest.raises(RenderError, match=cause):
        renderer.render("chat", HELLO, VLLM)
    assert renderer.render("chat", HELLO, dialect_name("sglang", None))[0].text == "Hi"
