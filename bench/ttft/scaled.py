"""Shrinks a workload to fit two cores: a trace block is 16 one-token words, and time runs faster."""

import contextlib
import json
import random
import string
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby, product
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from bench.peers import Engine
from bench.ttft.workloads import BLOCK_TOKENS
from coordinator.demo.launch import free_ports, local_url, start_worker
from coordinator.simulate.engine import RankSpec
from coordinator.simulate.trace import TraceRequest

MODEL = "timed"
BLOCK_WORDS = 16
TOKENS_A_WORD = BLOCK_TOKENS // BLOCK_WORDS
VOCABULARY = ["".join(letters) for letters in product(string.ascii_lowercase, repeat=3)]


def write_model(folder: Path) -> None:
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(VOCABULARY)}, unk_token="aaa"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "config.json").write_text("{}")


@lru_cache(maxsize=1 << 16)
def _block_ids(block: int) -> list[int]:
    return random.Random(block).choices(range(len(VOCABULARY)), k=BLOCK_WORDS)


def body(request: TraceRequest, as_ids: bool) -> bytes:
    words = -(-request.prompt_tokens // TOKENS_A_WORD)
    ids = list(chain.from_iterable(map(_block_ids, request.blocks)))[:words]
    prompt = ids if as_ids else " ".join([VOCABULARY[each] for each in ids])
    options = {"max_tokens": request.output_tokens, "stream": True, "stream_options": {"include_usage": True}}
    return json.dumps({"model": MODEL, "prompt": prompt, **options}).encode()


@contextlib.contextmanager
def fleet(ranks: Sequence[RankSpec], model_folder: Path, speed: float) -> Iterator[list[Engine]]:
    """Timed single-rank workers with empty caches. Those that are alike share a process."""
    engines = []
    with contextlib.ExitStack() as stack:
        for spec, alike in groupby(ranks):
            count = len(list(alike))
            port, events, replay = free_ports(count), free_ports(count), free_ports(count)
            flags = {
                "backend": "timed",
                "model": model_folder,
                "served-model-name": MODEL,
                "instances": count,
                "kv-events-port": events,
                "kv-replay-port": replay,
                "block-size": BLOCK_WORDS,
                "num-blocks": spec.cache_blocks,
                "max-num-batched-tokens": spec.max_batch_tokens // TOKENS_A_WORD,
                "max-queued": 100_000,
                "speed": speed,
                "prefill-base-seconds": spec.cost.prefill_base_seconds,
                "prefill-token-seconds": spec.cost.prefill_token_seconds * TOKENS_A_WORD,
                "prefill-attention-seconds": spec.cost.prefill_attention_seconds * TOKENS_A_WORD**2,
                "decode-step-seconds": spec.cost.decode_step_seconds,
                "decode-sequence-seconds": spec.cost.decode_sequence_seconds,
                "drain-seconds": 0,
            }
            words = [word for name, value in flags.items() for word in (f"--{name}", value)]
            worker = stack.enter_context(start_worker(port, "--serial-prefill", *words))
            worker.wait_ready(f"{local_url(port + count - 1)}/health")
            engines += [Engine(port + each, events + each, replay + each) for each in range(count)]
        yield engines
