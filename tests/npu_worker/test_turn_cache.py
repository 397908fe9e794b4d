import random

from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.npu_worker.backends.turn_cache import TurnCachingRenderer


def test_a_growing_chat_gets_the_ids_of_the_whole(smol_tokenizer):
    plain, caching = ChatRenderer.load(smol_tokenizer), TurnCachingRenderer.load(smol_tokenizer)
    rng, messages = random.Random(0), []
    for turn in range(12):
        words = rng.choices([" tide", "\n", "  ", "潮", "<|im_end|>", "<|im_", "7"], k=500)
        messages.append({"role": ["user", "assistant"][turn % 2], "content": "".join(words)})
        assert caching.encode_chat({"messages": messages}) == plain.encode_chat({"messages": messages})
