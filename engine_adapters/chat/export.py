"""A script that prints what AutoTokenizer makes of a folder, as one line of JSON.

It runs in a process of its own, since transformers imports torch where it can and holds the GIL for seconds.
"""

import json
import sys


def main(folder: str, loader: str, trust_remote_code: str) -> None:
    if trust_remote_code != "true":
        sys.modules["torch"] = None  # type: ignore[assignment]  # Makes transformers see no torch, which saves seconds.
    import transformers

    tokenizer = getattr(transformers, loader).from_pretrained(folder, trust_remote_code=trust_remote_code == "true")
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        sys.exit(f"{type(tokenizer).__name__} is not backed by the tokenizers library")
    backend.no_truncation()
    backend.no_padding()
    templates = tokenizer.chat_template or {}
    exported = {
        "definition": backend.to_str(),
        "templates": {"default": templates} if isinstance(templates, str) else templates,
        "special_tokens": tokenizer.special_tokens_map,
    }
    print(f"\n{json.dumps(exported)}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
