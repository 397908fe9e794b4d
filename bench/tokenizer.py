"""CPU time of the front end's tokenizer, beside tokenizing each prompt whole with the tokenizers library.

python -m bench.tokenizer [--tokenizer NAME_OR_DIR] [--without-fastokens]
"""

import argparse
import asyncio
import itertools
import sys
import sysconfig
import time
from pathlib import Path

import msgspec
import psutil
from jinja2.sandbox import ImmutableSandboxedEnvironment

from coordinator.core.blocks import block_hashes
from coordinator.tokenizer.backend import use_one_thread
from coordinator.tokenizer.model import ModelTokenizer
from engine_adapters.chat import sandbox
from engine_adapters.chat.dialects import WORKER_DIALECT
from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.profile import Route

BLOCK_SIZE = 16


class Source:
    """Python's own library, a stretch at a time, so that no text comes twice."""

    def __init__(self) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self.text = "".join(path.read_text(errors="replace") for path in files)
        self._at = 0

    def take(self, chars: int) -> str:
        self._at += chars
        return self.text[self._at - chars : self._at]


async def compare(name: str, renderer: ChatRenderer, ours: ModelTokenizer, route: Route, wire: list[bytes]) -> None:
    """Bodies are decoded afresh, as a front end gets them: strings that were seen before would hash for free."""
    ours_seconds = whole_seconds = 0.0
    found = []
    for raw in wire:
        body = msgspec.json.decode(raw)
        started = time.process_time()
        (prompt,) = await ours.encode_async(route, body, WORKER_DIALECT, len(raw), [BLOCK_SIZE])
        ours_seconds += time.process_time() - started
        found.append(prompt.hashes(BLOCK_SIZE))
    for raw, hashes in zip(wire[::5], found[::5], strict=True):
        body = msgspec.json.decode(raw)
        started = time.process_time()
        expected = block_hashes(renderer.encode(route, body)[0], BLOCK_SIZE)
        whole_seconds += time.process_time() - started
        if hashes != expected:
            sys.exit(f"{name}: the hashes differ")
    ours_us, whole_us = ours_seconds / len(wire) * 1e6, whole_seconds / len(wire[::5]) * 1e6
    print(f"{name:32} {ours_us:8.0f} us   whole {whole_us:8.0f} us   ratio {ours_us / whole_us:.3f}")


def follow_ups(source: Source, ours: ModelTokenizer) -> list[bytes]:
    roles = ("user", "assistant")
    chats = [[{"role": roles[n % 2], "content": source.take(2000)} for n in range(51)] for _ in range(8)]
    for chat in chats:
        ours.encode("chat", {"messages": chat}, WORKER_DIALECT)[0].hashes(BLOCK_SIZE)
    wire = []
    for _, chat in itertools.product(range(25), chats):
        chat += [{"role": "assistant", "content": "ok"}, {"role": "user", "content": source.take(2000)}]
        wire.append(msgspec.json.encode({"messages": chat}))
    return wire


async def huge(ours: ModelTokenizer, text: str) -> None:
    process = psutil.Process()
    before_bytes = peak_bytes = process.memory_info().rss
    started = time.process_time()
    job = asyncio.ensure_future(
        ours.encode_async("completions", {"prompt": text}, WORKER_DIALECT, len(text), [BLOCK_SIZE])
    )
    held_seconds = 0.0
    while not job.done():
        # The process's CPU time between two wake-ups leaves out the time that other processes had the cores.
        slept = time.process_time()
        await asyncio.sleep(0.001)
        held_seconds = max(held_seconds, time.process_time() - slept)
        peak_bytes = max(peak_bytes, process.memory_info().rss)
    tokens, seconds = job.result()[0].tokens, time.process_time() - started
    print(
        f"{f'{tokens:,} tokens':32} {seconds:8.2f} s    {(peak_bytes - before_bytes) / 2**20:4.0f} MiB more memory"
        f"   longest wait of the event loop {held_seconds * 1e3:.1f} ms"
    )


async def run(name_or_folder: str) -> None:
    use_one_thread()
    renderer = ChatRenderer.load(name_or_folder)
    ours, source = ModelTokenizer(renderer), Source()
    print(f"{name_or_folder} through {ours.backend}; CPU time of a request, with hashes for blocks of {BLOCK_SIZE}")

    ids = renderer.encode_text(source.take(2_000_000), add_special_tokens=False)
    texts = [renderer.decode(ids[at : at + 256]) for at in range(0, 1600 * 256, 256)]
    await compare(
        "unseen, 256 tokens", renderer, ours, "completions", [msgspec.json.encode({"prompt": text}) for text in texts]
    )
    await compare("2 KB more on a 100 KB chat", renderer, ours, "chat", follow_ups(source, ours))
    chars_per_token = 2_000_000 / len(ids)
    for tokens in (250_000, 1_000_000, 4_000_000):
        await huge(ours, (f"{tokens} {source.text}" * 8)[: int(tokens * chars_per_token)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--without-fastokens", action="store_true")
    parser.add_argument("--stock-sandbox", action="store_true", help="run templates without our shortcuts")
    arguments = parser.parse_args()
    if arguments.without_fastokens:
        sys.modules["fastokens"] = None  # type: ignore[assignment]
    if arguments.stock_sandbox:
        sandbox._Sandbox = ImmutableSandboxedEnvironment  # type: ignore[misc, assignment]
    asyncio.run(run(arguments.tokenizer))


if __name__ == "__main__":
    main()
