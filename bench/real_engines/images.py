"""Checks the cached tokens that are predicted for chats with images, on real vLLM with SmolVLM."""

import argparse
import base64
import contextlib
import itertools
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import zmq
from huggingface_hub import snapshot_download

from bench.real_engines.client import Json, Reply, new_text, send
from bench.real_engines.engines import BLOCK_SIZE, CHAT, HTTP, MESSAGES, RESPONSES, RealVllm
from bench.real_engines.fleet import EVENT_SECONDS, serve
from bench.real_engines.image_cases import BLACK, Chat, png, run_cases, run_chat_cases, run_tool_cases, written
from bench.real_engines.record import VECTORS
from coordinator.config.schema import LOOPBACK
from coordinator.demo.launch import Server, free_ports, local_url

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
"""An image is then 64 tokens, and takes seconds on a CPU."""
REJOIN_SECONDS = 5


class ImageFleet(contextlib.ExitStack):
    """Two coordinators that take the requests in turn, their conductor, and a record of all that the engine said."""

    def __init__(self, engine: RealVllm) -> None:
        super().__init__()
        self.wrong = 0
        self.lines: list[Json] = [{"kind": "meta", "version": engine.version, "block_size": BLOCK_SIZE}]
        self._events = self.enter_context(zmq.Context.instance().socket(zmq.SUB))
        self._events.subscribe(b"")
        self._events.connect(f"tcp://{LOOPBACK}:{engine.events_port}")
        self._port, self._snapshot = free_ports(), Path(self.enter_context(tempfile.TemporaryDirectory()), "index")
        self._conductor = self._start_conductor()
        self.callback(lambda: self._conductor.stop())
        conductor = {"urls": [local_url(self._port)]}
        self.coordinators = [self.enter_context(serve(engine, conductor=conductor)) for _ in range(2)]
        self._in_turn = itertools.cycle(self.coordinators)

    def _start_conductor(self) -> Server:
        server = Server.module("coordinator.conductor", "--port", self._port, "--snapshot-file", self._snapshot)
        return server.wait_ready(f"{local_url(self._port)}/health")

    def restart_conductor(self) -> None:
        time.sleep(EVENT_SECONDS)
        self._conductor.stop()
        self._conductor = self._start_conductor()
        time.sleep(REJOIN_SECONDS)
        self.lines.append({"kind": "restart"})

    def ask(self, case: str, route: str, body: Json) -> Reply:
        reply = next(self._in_turn).ask(route, body)
        batches = []
        while self._events.poll(100):
            batches.append(base64.b64encode(self._events.recv_multipart()[-1]).decode())
        predicted, cached, prompt = reply.predicted_tokens, reply.reported_tokens, reply.prompt_tokens
        self.wrong += predicted != cached
        verdict = "PASS" if predicted == cached else "FAIL"
        print(f"{verdict} {route}: {case}: predicted {predicted}, reported {cached} of {prompt}", flush=True)
        counts = {"prompt_tokens": prompt, "cached_tokens": cached}
        self.lines.append({"kind": "request", "case": case, "path": route, "body": body, **counts, "events": batches})
        return reply


def names_are_private(engine: RealVllm) -> bool:
    """One tenant gives an image a `uuid`. Only it may then use that name alone."""
    keys = [{"name": name, "key": name * 8, "cache_salt": name} for name in ("red", "blue")]
    with_image, by_name = (
        Chat(CHAT, ((image | {"uuid": "plan"}, "What is this?"),)).body
        for image in (written(CHAT, BLACK), {"type": "image_url", "image_url": None})
    )
    asked = (("red", with_image), ("red", by_name), ("blue", by_name))
    with serve(engine, api_keys=keys) as serving:
        ours = [send(serving.url, CHAT, body, {"authorization": f"Bearer {name * 8}"}).status for name, body in asked]
    alone = [send(engine.url, CHAT, body | {"cache_salt": name}).status for name, body in asked]
    private = ours[:2] == [200, 200] and ours[2] >= 400
    print(f"{'PASS' if private else 'FAIL'} another tenant's uuid: status {ours[2]}; from the engine alone, {alone[2]}")
    return private


def time_render(engine: RealVllm, screenshots: int, words: int = 1000) -> str:
    """What it would cost to ask the engine for the ids of a chat's next turn, which adds only text."""
    chat = Chat(CHAT, ((new_text(words),),))
    for _ in range(screenshots):
        chat = chat.then(png([random.randbytes(1280) if row % 4 == 0 else bytes(1280) for row in range(800)]))
    seconds = []
    for _ in range(6):
        body = json.dumps((chat := chat.then("Go on.")).body | {"mm_payload": "none"})
        began = time.perf_counter()
        HTTP.post(
            f"{engine.url}{CHAT}/render", content=body, headers={"content-type": "application/json"}
        ).raise_for_status()
        seconds.append(time.perf_counter() - began)
    first, *later = (1000 * each for each in seconds)
    return f"/render with {screenshots} screenshots: {first:.0f} ms, then at least {min(later):.0f} ms for each turn"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="write tests/vectors/vllm_images.jsonl")
    parser.add_argument("--seed", type=int, default=0, help="of the chats' texts")
    options = parser.parse_args()
    random.seed(options.seed)
    folder = Path(snapshot_download(VISION_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    arguments = ["--skip-mm-profiling", "--enable-scale-out", "--mm-processor-kwargs", json.dumps(ONE_TILE)]
    with RealVllm(model=folder, cache_tokens=4096, arguments=arguments) as engine, ImageFleet(engine) as fleet:
        for route in (CHAT, MESSAGES, RESPONSES):
            run_cases(fleet, route)
        run_chat_cases(fleet)
        for route in (MESSAGES, RESPONSES):
            run_tool_cases(fleet, route)
        if options.record:
            (VECTORS / "vllm_images.jsonl").write_text("".join(json.dumps(line) + "\n" for line in fleet.lines))
        if doubted := sum(each.metric("kv_coordinator_wrong_renderings_total") for each in fleet.coordinators):
            print("FAIL: a rendering was taken for wrong")
        for screenshots in (0, 1, 10):
            print(time_render(engine, screenshots))
        return 0 if names_are_private(engine) and not fleet.wrong and not doubted else 1


if __name__ == "__main__":
    sys.exit(main())
