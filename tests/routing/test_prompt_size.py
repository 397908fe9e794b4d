import pytest

from coordinator.routing import prompt_size
from coordinator.routing.prompt_size import estimate_tokens
from engine_adapters.apis import APIS

TEXT, PADDING = "x" * 400, "A" * 280_000
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PADDING}"}}


@pytest.mark.parametrize(
    ("route", "body", "tokens"),
    [
        ("completions", {"prompt": TEXT, "user": PADDING, "messages": PADDING}, 100),
        ("completions", {"prompt": [[1, 2], [3]]}, 3),
        ("generate", {"text": [TEXT, "潮" * 400], "image_data": PADDING}, 400),
        ("chat", {"messages": [{"role": "user", "content": TEXT, "pad": PADDING}], "input": PADDING}, 100),
        ("chat", {"messages": [{"role": "user", "content": [IMAGE, {"text": TEXT}]}]}, 612),
        ("chat", {"messages": [{"tool_calls": [{"function": {"arguments": TEXT}}]}], "tools": [{"a": TEXT}]}, 202),
        ("messages", {"system": TEXT, "messages": [{"content": [{"source": {"data": PADDING}}]}]}, 612),
        ("messages", {"messages": [{"content": [{"type": "tool_use", "input": {"path": TEXT}}]}]}, 102),
        ("responses", {"instructions": TEXT, "input": [{"output": TEXT}], "metadata": {"a": PADDING}}, 200),
        ("other", {"query": TEXT, "documents": [TEXT, {"text": TEXT}], "pad": PADDING}, 300),
    ],
)
def test_only_the_prompt_counts(route, body, tokens):
    assert estimate_tokens(APIS[route], body) == tokens


def test_of_a_huge_conversation_a_sample_is_read(monkeypatch):
    read, count = [], prompt_size._text_tokens
    monkeypatch.setattr(prompt_size, "_text_tokens", lambda text: read.append(1) or count(text))
    message = {"role": "user", "content": [{"type": "text", "text": TEXT}] * 30}
    assert estimate_tokens(APIS["chat"], {"messages": [message] * 20_000}) == 20_000 * 30 * 100
    assert len(read) < prompt_size.MAX_VISITED_VALUES
