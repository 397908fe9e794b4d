"""Records a real engine's replies, with which tests/e2e/test_stand_ins.py compares the stand-ins."""

import json
from collections.abc import Iterator
from pathlib import Path

from bench.real_engines.client import Json, new_text, request_body, streamed
from bench.real_engines.engines import BLOCK_SIZE, COMPLETIONS, HTTP, RealEngine
from bench.real_engines.install import MODEL, TOOLS, install_model

VECTORS = Path(__file__).parents[2] / "tests" / "vectors"
DISCOVERY = {
    "vllm": ("/v1/models", "/version", "/kv_event_sources"),
    "sglang": ("/v1/models", "/server_info", "/model_info", "/v1/loads"),
}


def _requests(engine: RealEngine) -> Iterator[tuple[str, str, Json | None]]:
    for path in DISCOVERY[engine.name]:
        yield "discovery", path, None
    for route in engine.routes:
        whole, stream = (request_body(route, new_text(2 * BLOCK_SIZE), "The first shop", 3) for _ in range(2))
        yield "cold", route, whole
        yield "warm", route, whole
        yield "cold stream", route, streamed(route, stream)
        yield "warm stream", route, streamed(route, stream)
    yield "tokenize", "/tokenize", {"model": MODEL, "prompt": "Hello there"}
    short = request_body(COMPLETIONS, "Hello")
    yield "negative max_tokens", COMPLETIONS, short | {"max_tokens": -1}
    yield "too long", COMPLETIONS, short | {"max_tokens": engine.cache_tokens}
    yield "unknown model", COMPLETIONS, short | {"model": "other"}


def record(engine: RealEngine) -> Path:
    """Returns the file that it wrote."""
    lines = []
    for name, path, body in _requests(engine):
        reply = HTTP.request("GET" if body is None else "POST", engine.url + path, json=body)
        text = reply.text.replace(str(install_model()), MODEL).replace(f"{TOOLS}/", "")
        exchange = {"name": name, "path": path, "body": body, "status": reply.status_code, "reply": text}
        lines.append(json.dumps({"version": engine.version} | exchange, ensure_ascii=False) + "\n")
    file = VECTORS / f"{engine.name}_replies.jsonl"
    file.write_text("".join(lines), encoding="utf-8")
    return file
