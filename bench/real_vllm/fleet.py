"""The engines that the checks share, and `serve` in front of them."""

import contextlib
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench.real_vllm.engine import MODEL, RealVllm
from coordinator.demo.launch import free_ports, local_url, start_coordinator


class CheckFailed(Exception):
    pass


def require(condition: object, failure: str) -> None:
    if not condition:
        raise CheckFailed(failure)


def ledger_text(sentences: int, seed: int) -> str:
    """About 11 tokens a sentence; two seeds differ within the first."""
    draw = random.Random(seed)
    goods = ("apples", "nails", "ropes", "lamps", "tiles")
    return " ".join(
        f"Shop {draw.randrange(1000)} sold {draw.randrange(100)} {draw.choice(goods)} today." for _ in range(sentences)
    )


def read_metric(url: str, name: str) -> float:
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", timeout=60).text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


class Engines(contextlib.ExitStack):
    """Each is started when first used."""

    @cached_property
    def two_ranks(self) -> RealVllm:
        return self.enter_context(RealVllm(dp_size=2))

    @cached_property
    def one_rank(self) -> RealVllm:
        return self.enter_context(RealVllm(cache_bytes=1 << 30))


@dataclass(frozen=True)
class Serving:
    url: str
    admin_url: str

    def explain(self, body: dict[str, Any]) -> dict[str, Any]:
        reply = httpx.post(f"{self.admin_url}/explain", json=body, params={"token_ids": "true"}, timeout=60)
        document: dict[str, Any] = reply.json()
        return document


@contextlib.contextmanager
def serve(*engines: RealVllm) -> Iterator[Serving]:
    """With no setting but the engines' URLs and two free ports."""
    port, admin_port = free_ports(), free_ports()
    flags = [word for engine in engines for word in ("--engine", engine.url)]
    serving = Serving(local_url(port), local_url(admin_port))
    with start_coordinator(port, admin_port, *flags) as server:
        try:
            _wait_for_all(serving, engines)
            yield serving
        except Exception:
            print(server.output()[-4000:])
            raise


def _wait_for_all(serving: Serving, engines: tuple[RealVllm, ...]) -> None:
    for _ in range(600):
        candidates = serving.explain({"model": MODEL, "prompt": "Hello"}).get("candidates", ())
        if {candidate["instance"] for candidate in candidates} == {engine.id for engine in engines}:
            return
        time.sleep(0.1)
    raise CheckFailed("not every engine joined")
