"""A trace's requests as chats, and the ways of denying the coordinator their token ids.

The engines compute the same tokens in every case, so the cached shares can be compared.
"""

import base64
import json
from pathlib import Path

from bench.ttft import scaled
from coordinator.simulate.trace import TraceRequest

CASES = ("exact", "no-tokenizer", "wrong-template", "image")
PATH = "/v1/chat/completions"
WORKER = "bench.ttft.chat_worker"
IMAGE_URL = "data:image/png;base64,"
IMAGE_BYTES = 6000
MESSAGE_BLOCKS = 4


def body(request: TraceRequest, case: str) -> bytes:
    """With an image, that stands for the prompt's first block."""
    first, *blocks = scaled.block_texts(request, as_ids=False)
    if case == "image":
        url = IMAGE_URL + base64.b64encode(first.encode().ljust(IMAGE_BYTES)).decode()
        opening: object = [{"type": "image_url", "image_url": {"url": url}}]
    else:
        opening = first
    texts = [" ".join(blocks[start : start + MESSAGE_BLOCKS]) for start in range(0, len(blocks), MESSAGE_BLOCKS)]
    messages = [
        {"role": ("user", "assistant")[number % 2], "content": content}
        for number, content in enumerate([opening, *texts])
    ]
    fields = {"model": scaled.MODEL, "messages": messages, "max_tokens": scaled.output_words(request)}
    return json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}}).encode()


def coordinator_flags(case: str | None, folder: Path) -> list[str]:
    if case not in ("no-tokenizer", "wrong-template"):
        return []
    (tokenizer := folder / case).mkdir()
    if case == "wrong-template":
        scaled.write_model(tokenizer)
        settings = json.loads((file := tokenizer / "tokenizer_config.json").read_text())
        file.write_text(json.dumps(settings | {"chat_template": "bad " + settings["chat_template"]}))
    return ["--tokenizer", str(tokenizer)]
