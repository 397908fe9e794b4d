"""Small tokenizers built the way that the main model families build theirs, and text that is hard on them."""

import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from engine_adapters.chat.files import Export, ModelFiles
from engine_adapters.chat.renderer import ChatRenderer

MARKERS = ["<s>", "</s>", "<|turn|>", "<|end|>"]
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
ATOMS = [
    *" \n\r\t'.,-_/<>|aAzsStTeI0179é，。的潮はя다م٣ſ\x00\x85\xa0\u3000\u0301\u0338🌊",
    *["  ", "\n\n", "'ll", "'s", " the", " tide", "High", "e ", "e,", "e7", "7 ", "的，", "я ", "<|tu", "rn|>"],
    *["<|turn|>", "<|end|>", "<|im_start|>", "<|im_end|>", "<｜User｜>", "</think>", "of the"],
]

_SENTENCES = (
    "the tide turns at dusk, and each ferry waits for deep water near Oban harbour while gulls circle old ropes or "
    "nets. Pilots read charts by lamp light when fog rolls in"
)

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = {
    "qwen": rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "llama3": rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTIONS}?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}
FAMILIES = [*_WORDS, "prefix_space", "metaspace", "prepend", "superword", "stripping_markers", "spaced_token"]


def hard_text(rng, atoms):
    return "".join(rng.choices(ATOMS, k=atoms))


def family_renderer(family):
    tokenizer = Tokenizer(models.BPE())
    if family in _WORDS:
        words = pre_tokenizers.Split(Regex(_WORDS[family]), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    elif family == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif family == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(family == "prefix_space", use_regex=family != "superword")
    if family == "qwen":
        tokenizer.normalizer = normalizers.NFC()

    rng = random.Random(0)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([hard_text(rng, 30) for _ in range(300)], trainer)
    strips = family == "stripping_markers"
    tokenizer.add_special_tokens([AddedToken(text, lstrip=strips, rstrip=strips, special=True) for text in MARKERS])
    if family == "spaced_token":
        tokenizer.add_tokens(["of the", "e<|turn|>"])
    ends = [(text, tokenizer.token_to_id(text)) for text in MARKERS[:2]]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return renderer_of(tokenizer.to_str(), TEMPLATE)


def renderer_of(definition, template, config=None, defaults=None, content_format="auto"):
    export = Export(definition, {"default": template} if template else {}, {"bos_token": "<s>", "eos_token": "</s>"})
    return ChatRenderer(ModelFiles(export, config or {}, {}, None, False), None, defaults or {}, content_format)


def byte_renderer(template, **settings):
    """One token a byte, for tests that are about the text."""
    vocabulary = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return renderer_of(tokenizer.to_str(), template, **settings)


def prose(seed, chars):
    """Plain text that differs from one seed to the next."""
    rng = random.Random(seed)
    return " ".join(rng.choices(_SENTENCES.split(), k=chars // 2))[:chars]
