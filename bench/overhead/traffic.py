"""Prompts for the benchmarks, and a client that checks every reply."""

import json
import random
import sysconfig
from functools import cache
from pathlib import Path

import aiohttp
from tokenizers import Tokenizer

from bench.overhead.rig import MODEL, tokenizer_folder


@cache
def one_token_words() -> list[str]:
    tokenizer = Tokenizer.from_file(f"{tokenizer_folder()}/tokenizer.json")
    words = sorted(f" {token[1:]}" for token in tokenizer.get_vocab() if token[0] == "Ġ" and token[1:].isalpha())
    return [word for word in words if word.isascii() and len(tokenizer.encode(word).ids) == 1]


def random_prompt(rng: random.Random, tokens: int) -> str:
    return "".join(rng.choices(one_token_words(), k=tokens))


@cache
def source_code() -> str:
    """A few megabytes of the standard library."""
    return "".join(path.read_text(errors="replace") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def session(url: str, keep_alive: bool = True) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, force_close=not keep_alive)
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(total=600))


async def post(client: aiohttp.ClientSession, path: str, **body: object) -> bytes:
    data = json.dumps({"model": MODEL, **body})
    async with client.post(path, data=data, headers={"content-type": "application/json"}) as reply:
        content = await reply.read()
    if reply.status != 200 or (body.get("stream") and not content.rstrip().endswith(b"[DONE]")):
        raise RuntimeError(f"{path} answered {reply.status}: {content[-300:]!r}")
    return content
