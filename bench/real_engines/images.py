"""Checks that a chat which opens with an image is matched past it, on real vLLM with SmolVLM."""

import base64
import json
import struct
import sys
import zlib
from pathlib import Path

from huggingface_hub import snapshot_download

from bench.real_engines.client import Json, Reply, new_text, streamed
from bench.real_engines.engines import BLOCK_SIZE, CHAT, MESSAGES, RealVllm
from bench.real_engines.fleet import CheckFailed, Serving, require, serve
from bench.real_engines.install import MODEL

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
"""An image is then 64 tokens, and takes seconds on a CPU."""


def plain_png(grey: int, side: int = 64) -> bytes:
    pixels = zlib.compress((b"\0" + bytes([grey]) * side) * side)
    chunks = (b"IHDR" + struct.pack(">2I5B", side, side, 8, 0, 0, 0, 0), b"IDAT" + pixels, b"IEND")
    framed = ((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def opening(route: str, grey: int, text: str) -> Json:
    data = base64.b64encode(plain_png(grey)).decode()
    image = {
        CHAT: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    }[route]
    messages = [{"role": "user", "content": [image, {"type": "text", "text": text}]}]
    return {"model": MODEL, "messages": messages, "max_tokens": 1, "temperature": 0}


def next_turn(body: Json) -> Json:
    more = [{"role": "assistant", "content": "I see."}, {"role": "user", "content": new_text(2 * BLOCK_SIZE)}]
    return body | {"messages": body["messages"] + more}


def check_images(serving: Serving, route: str, greys: tuple[int, int]) -> str:
    def as_predicted(body: Json, reason: str) -> Reply:
        reply = serving.ask(route, body)
        require(reply.headers["x-kv-reason"] == reason, f"the reason is not {reason}: {reply}")
        require(reply.predicted_tokens == reply.reported_tokens, f"a wrong prediction: {reply}")
        return reply

    text = new_text(2 * BLOCK_SIZE)
    as_predicted(first := opening(route, greys[0], text), "cold")
    second = as_predicted(streamed(route, next_body := next_turn(first)), "content_match")
    third = as_predicted(next_turn(next_body), "content_match")
    as_predicted(opening(route, greys[1], text), "cold")
    require(not serving.metric("kv_coordinator_wrong_renderings_total"), "a rendering was taken for wrong")
    hits = " and ".join(f"{each.predicted_tokens} of {each.prompt_tokens}" for each in (second, third))
    return f"later turns had {hits} tokens cached, as predicted; the same text with another image had none"


def main() -> int:
    folder = Path(snapshot_download(VISION_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    arguments = ["--skip-mm-profiling", "--mm-processor-kwargs", json.dumps(ONE_TILE)]
    with RealVllm(model=folder, cache_tokens=2048, arguments=arguments) as engine, serve(engine) as serving:
        for route, greys in ((CHAT, (0, 80)), (MESSAGES, (160, 240))):
            try:
                print(f"PASS {route}: {check_images(serving, route, greys)}", flush=True)
            except CheckFailed as failure:
                print(f"FAIL {route}: {failure}")
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
