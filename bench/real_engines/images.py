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
from coordinator.config.schema import LOOPBACK, ModelConfig
from coordinator.demo.launch import Server, free_ports, local_url
from coordinator.routing.content import read_content
from coordinator.tokenizer.model import ModelTokenizer
from engine_adapters.apis import APIS
from engine_adapters.chat.dialects import dialect_name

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


def chat_with(screenshots: int) -> list[Json]:
    """Six turns of one chat, of which the later ones add only text."""
    chat = Chat(CHAT, ((new_text(1000),),))
    for _ in range(screenshots):
        chat = chat.then(png([random.randbytes(1280) if row % 4 == 0 else bytes(1280) for row in range(800)]))
    return [(chat := chat.then("Go on.")).body for _ in range(6)]


def time_render(engine: RealVllm, body: Json) -> float:
    content, began = json.dumps(body | {"mm_payload": "none"}), time.perf_counter()
    headers = {"content-type": "application/json"}
    HTTP.post(f"{engine.url}{CHAT}/render", content=content, headers=headers).raise_for_status()
    return 1000 * (time.perf_counter() - began)


def time_our_own(tokenizer: ModelTokenizer, body: Json) -> float:
    began = time.perf_counter()
    tokenizer.encode("chat", body, dialect_name("vllm", RealVllm.version))
    read_content(APIS["chat"], body)
    return 1000 * (time.perf_counter() - began)


def compare_costs(engine: RealVllm, folder: Path) -> None:
    """Prints what it would cost to ask the engine for the ids, and what our way costs."""
    tokenizer = ModelTokenizer.load(ModelConfig(tokenizer=str(folder)))
    for screenshots in (0, 1, 10):
        turns = chat_with(screenshots)
        first, *later = (time_render(engine, body) for body in turns)
        ours = min(time_our_own(tokenizer, body) for body in turns)
        print(f"{screenshots} screenshots: /render {first:.0f} ms, then {min(later):.0f} ms a turn; ours {ours:.1f} ms")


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
        compare_costs(engine, folder)
        return 0 if names_are_private(engine) and not fleet.wrong and not doubted else 1


if __name__ == "__main__":
    sys.exit(main())
