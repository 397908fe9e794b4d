"""Long prompts are tokenized away from the event loop."""

import asyncio
import gc
import threading

import pytest

from coordinator.core.blocks import block_hashes
from coordinator.tokenizer.backend import TokenizerBackend
from coordinator.tokenizer.offload import JobThread
from coordinator.tokenizer.prompt import TokenizeError
from engine_adapters.chat.dialects import WORKER_DIALECT
from tests.tokenizer.families import prose


class Calls:
    """Records each call of the back end, and holds those of other threads while the gate is shut."""

    def __init__(self, monkeypatch):
        self.inline_chars, self.away_chars = [], []
        self.gate, self.entered = threading.Event(), threading.Event()
        self.gate.set()
        loop_thread, encode = threading.current_thread(), TokenizerBackend.encode

        def recorded(backend, texts):
            inline = threading.current_thread() is loop_thread
            (self.inline_chars if inline else self.away_chars).append(sum(map(len, texts)))
            if not inline:
                self.entered.set()
                assert self.gate.wait(60)
            return encode(backend, texts)

        monkeypatch.setattr(TokenizerBackend, "encode", recorded)


def send(tokenizer, text):
    return asyncio.ensure_future(
        tokenizer.encode_async("completions", {"prompt": text}, WORKER_DIALECT, len(text), [16])
    )


async def test_a_9_mib_prompt_goes_in_short_stretches_while_others_are_served(smol, smol_renderer, monkeypatch):
    calls = Calls(monkeypatch)
    paragraph = " " + prose("huge", 4090).strip() + " tide"
    repeats = (9 << 20) // len(paragraph)
    calls.gate.clear()
    huge = send(smol, paragraph * repeats)
    assert await asyncio.to_thread(calls.entered.wait, 60)
    assert len(await asyncio.gather(*(send(smol, f"stream {n}") for n in range(50)))) == 50
    assert not huge.done()
    calls.gate.set()
    (prompt,) = await huge
    expected = smol_renderer.encode_text(paragraph) * repeats
    assert prompt.token_ids() == expected
    assert prompt.hashes(16) == block_hashes(expected, 16)
    assert max(calls.inline_chars) < 100
    assert max(calls.away_chars) < 40_000


async def test_a_long_cold_prompt_leaves_the_loop_and_its_follow_up_does_not(smol, monkeypatch):
    calls, text = Calls(monkeypatch), prose("cold", 100_000)
    await asyncio.gather(*(send(smol, text) for _ in range(5)))
    assert 100_000 <= sum(calls.away_chars) < 110_000
    calls.away_chars.clear()
    await send(smol, text + " and more")
    assert calls.inline_chars
    assert not calls.away_chars


async def test_cancelling_stops_the_work(smol, monkeypatch):
    calls = Calls(monkeypatch)
    calls.gate.clear()
    running, queued = send(smol, prose("running", 300_000)), send(smol, prose("queued", 300_000))
    assert await asyncio.to_thread(calls.entered.wait, 60)
    running.cancel()
    queued.cancel()
    await asyncio.wait([running, queued])
    calls.gate.set()
    await send(smol, prose("next", 20_000))
    assert sum(calls.away_chars) < 60_000


async def test_the_queue_is_bounded_and_recovers():
    thread, gate = JobThread(most_jobs=2), threading.Event()
    held = [asyncio.ensure_future(thread.run(lambda _: gate.wait(60))) for _ in range(2)]
    await asyncio.sleep(0)
    with pytest.raises(TokenizeError, match="too many"):
        await thread.run(lambda _: None)
    gate.set()
    assert await asyncio.gather(*held) == [True, True]
    assert await thread.run(lambda _: 7) == 7


async def test_a_small_job_overtakes_large_ones():
    thread, gate, order = JobThread(most_jobs=9), threading.Event(), []
    jobs = [thread.run(lambda _: gate.wait(60))]
    jobs += [thread.run(lambda _, size=size: order.append(size), size) for size in (9 << 20, 9 << 20, 1000)]
    done = asyncio.gather(*jobs)
    await asyncio.sleep(0)
    gate.set()
    await done
    assert order == [1000, 9 << 20, 9 << 20]


async def test_a_client_that_leaves_logs_nothing(caplog):
    thread, gate = JobThread(most_jobs=9), threading.Event()
    left = [asyncio.ensure_future(thread.run(lambda pause: (gate.wait(60), pause()))) for _ in range(2)]
    await asyncio.sleep(0)
    for job in left:
        job.cancel()
    await asyncio.wait(left)
    gate.set()
    await thread.run(lambda _: None)
    del left, job
    gc.collect()
    assert not caplog.records
