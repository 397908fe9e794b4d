"""Streams that answer a question about an image, cut on real vLLM with SmolVLM."""

import asyncio
import contextlib
import json
from pathlib import Path

import aiohttp
from huggingface_hub import snapshot_download

from bench.chaos.cuts.cutter import CUT_HEADER
from bench.chaos.cuts.model import RESPONSES, ROUTES
from bench.chaos.cuts.sdk_reader import STREAM_ERRORS, Malformed, SdkReader
from bench.chaos.cuts.sweep import agrees, cut_fleet
from bench.real_engines.engines import RealVllm, read_metric
from bench.real_engines.fleet import CheckFailed, Setup, require
from bench.real_engines.image_cases import BLACK, Chat
from bench.real_engines.images import ONE_TILE, VISION_MODEL
from bench.real_engines.install import MODEL

OUTPUT_TOKENS = 12
CUTS = ("6", "6,3")
"""Six events are within the text on every API. The second form cuts the continuation too."""


def check_image_cuts(_: Setup) -> str:
    """A reply about an image is cut once, and twice, in its text, on the chat APIs."""
    folder = Path(snapshot_download(VISION_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    arguments = ["--skip-mm-profiling", "--mm-processor-kwargs", json.dumps(ONE_TILE)]
    with RealVllm(model=folder, cache_tokens=2048, arguments=arguments) as engine:
        try:
            asyncio.run(_compare(engine.url, folder))
        except (Malformed, *STREAM_ERRORS) as error:
            raise CheckFailed(f"a stream broke: {error}") from None
    return f"{len(ROUTES) * len(CUTS)} cut streams equal the uncut one"


async def _compare(engine_url: str, folder: Path) -> None:
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=900)) as session,
        cut_fleet(session, engine_url, MODEL, folder) as (url, admin_url),
        contextlib.aclosing(SdkReader(url)) as reader,
    ):
        for route in ROUTES:
            limit = {"max_output_tokens" if route == RESPONSES else "max_tokens": OUTPUT_TOKENS}
            body = Chat(route, ((BLACK, "Describe this image in detail."),)).body | limit
            expected = await reader.read(route, body)
            require(expected.output_tokens == OUTPUT_TOKENS, f"the reply is too short to be cut: {expected}")
            for cuts in CUTS:
                found = await reader.read(route, body, {CUT_HEADER: cuts})
                require(agrees(found, expected, cuts), f"{route} cut after {cuts} differs:\n{found}\n{expected}")
        continued = read_metric(admin_url, "kv_coordinator_continued_streams_total", result="continued")
        require(continued == len(ROUTES) * len(CUTS), f"only {continued:.0f} streams were continued")
