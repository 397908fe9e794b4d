"""Records what a real vLLM hands to a chat template, for each request in tests/vectors/vllm_dialect.jsonl.

    python -m bench.record_dialect

The template raises its own arguments as an error, which is the one way to see them on every route.
"""

import json
import tempfile
from pathlib import Path

import httpx

from bench.real_engines.engines import RealVllm
from bench.real_engines.install import MODEL

VECTORS = Path(__file__).parents[1] / "tests" / "vectors" / "vllm_dialect.jsonl"
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
SEEN = (
    '{"messages": messages, "tools": tools | default(none), "add_generation_prompt": add_generation_prompt,'
    ' "reasoning_effort": reasoning_effort | default(none),'
    ' "enable_thinking": enable_thinking | default(none)} | tojson'
)
# vLLM tries a template on these two texts to learn what it supports, and that must succeed.
TEMPLATE = f'{{{{ ({SEEN}) if messages[-1].content in ("Hi", "t") else raise_exception("<<<" ~ ({SEEN}) ~ ">>>") }}}}'
LOOP_OVER_PARTS = "{% for message in messages %}{% for part in message.content %}{% endfor %}{% endfor %}"


def main() -> None:
    cases = [json.loads(line) for line in VECTORS.read_bytes().splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        template = Path(folder, "template.jinja")
        template.write_text(TEMPLATE)
        flags = ["--chat-template", str(template), "--trust-request-chat-template"]
        with RealVllm(arguments=flags) as engine:
            version = httpx.get(f"{engine.url}/version").json()["version"]
            for case in cases:
                own_template = {"chat_template": LOOP_OVER_PARTS + TEMPLATE} if case["parts"] else {}
                body = {"model": MODEL, **case["body"], **own_template}
                error = httpx.post(engine.url + PATHS[case["route"]], json=body, timeout=60).json()["error"]["message"]
                if "<<<" not in error:
                    print(f"{case['name']}: refused before rendering: {error[:300]}")
                case |= {"version": version, "seen": error.partition("<<<")[2].partition(">>>")[0] or None}
    VECTORS.write_text("".join(json.dumps(case, ensure_ascii=False) + "\n" for case in cases), encoding="utf-8")


if __name__ == "__main__":
    main()
