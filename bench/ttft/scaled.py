"""Shrinks a workload to fit two cores: one word stands for 32 tokens, in prompts and replies, and time runs faster."""

import json
import string
from array import array
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import groupby, product
from pathlib import Path

from bench.ttft.workloads import BLOCK_TOKENS
from coordinator.simulate.engine import RankSpec
from coordinator.simulate.trace import TraceRequest

MODEL = "timed"
BLOCK_WORDS = 16
TOKENS_A_WORD = BLOCK_TOKENS // BLOCK_WORDS
VOCABULARY = ["".join(letters) for letters in product(string.ascii_lowercase, repeat=3)]

_IDS = [str(number) for number in range(len(VOCABULARY))]
_BODY = '{"model":"%s","prompt":%s,"max_tokens":%d,"stream":true,"stream_options":{"include_usage":true}}'


def write_model(folder: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(VOCABULARY)}, unk_token="aaa"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    # Dynamo takes no model without a chat template and these facts.
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    facts = {"architectures": ["Timed"], "model_type": MODEL, "max_position_embeddings": 1 << 17, "eos_token_id": 0}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(facts))


def prompt_words(request: TraceRequest) -> int:
    return min(-(-request.prompt_tokens // TOKENS_A_WORD), len(request.blocks) * BLOCK_WORDS)


def output_words(request: TraceRequest) -> int:
    """The prefill gives the first, and each of the others takes 32 decode steps."""
    return 1 + round((request.output_tokens - 1) / TOKENS_A_WORD)


def block_texts(request: TraceRequest, as_ids: bool) -> list[str]:
    separator = "," if as_ids else " "
    whole, rest = divmod(prompt_words(request), BLOCK_WORDS)
    parts = [_block_text(block, as_ids) for block in request.blocks[:whole]]
    if rest:
        parts.append(separator.join(_block_text(request.blocks[whole], as_ids).split(separator)[:rest]))
    return parts


def body(request: TraceRequest, as_ids: bool) -> bytes:
    prompt = ("," if as_ids else " ").join(block_texts(request, as_ids))
    return (_BODY % (MODEL, f"[{prompt}]" if as_ids else f'"{prompt}"', output_words(request))).encode()


def engine_groups(ranks: Sequence[RankSpec], model_folder: Path, speed: float) -> list[tuple[int, list[object]]]:
    """For each run of ranks that are alike: how many, and the flags that give a timed worker their behaviour."""
    groups = []
    for spec, alike in groupby(ranks):
        flags = {
            "model": model_folder,
            "served-model-name": MODEL,
            "block-size": BLOCK_WORDS,
            "num-blocks": spec.cache_blocks,
            "max-num-seqs": spec.max_sequences,
            "max-num-batched-tokens": spec.max_batch_tokens // TOKENS_A_WORD,
            "long-prefill-token-threshold": spec.long_prefill_tokens // TOKENS_A_WORD,
            "max-queued": 100_000,
            "speed": speed,
            "steps-per-token": TOKENS_A_WORD,
            "prefill-base-seconds": spec.cost.prefill_base_seconds,
            "prefill-step-seconds": spec.cost.prefill_step_seconds,
            "prefill-token-seconds": spec.cost.prefill_token_seconds * TOKENS_A_WORD,
            "prefill-attention-seconds": spec.cost.prefill_attention_seconds * TOKENS_A_WORD**2,
            "decode-step-seconds": spec.cost.decode_step_seconds,
            "decode-sequence-seconds": spec.cost.decode_sequence_seconds,
            "decode-context-seconds": spec.cost.decode_context_seconds * TOKENS_A_WORD,
        }
        words = [word for name, value in flags.items() for word in (f"--{name}", value)]
        groups.append((len(list(alike)), [*words, *(["--serial-prefill"] if spec.serial_prefill else [])]))
    return groups


@lru_cache(maxsize=1 << 17)
def _block_text(block: int, as_ids: bool) -> str:
    numbers = array("H", blake2b(block.to_bytes(8), digest_size=2 * BLOCK_WORDS).digest())
    separator, words = (",", _IDS) if as_ids else (" ", VOCABULARY)
    return separator.join([words[number % len(words)] for number in numbers])
