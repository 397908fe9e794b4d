"""How a fault in the settings is told to the user: where, what, and what to do."""

import difflib
import json
from collections.abc import Iterable
from typing import NamedTuple

KeyPath = tuple[str | int, ...]


class ConfigError(ValueError):
    """The settings cannot be used; each line of the message names one fault."""


class Problem(NamedTuple):
    """One fault in the settings, with the path of its key; one that is not fatal is only a warning."""

    path: KeyPath
    message: str
    fatal: bool = True

    def describe(self, where: str = "") -> str:
        dotted = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path).lstrip(".")
        return ": ".join(part for part in (where, dotted, self.message) if part)


def quoted(text: str) -> str:
    """Invisible characters become escapes, so that the reader can see what is wrong."""
    return json.dumps(text if len(text) <= 120 else text[:117] + "...", ensure_ascii=not text.isprintable())


def suggestion(word: str, choices: Iterable[str]) -> str:
    known = list(choices)
    word = word.lower().replace("-", "_")
    close = difflib.get_close_matches(word, known, n=1) or [name for name in known if word and word in name][:1]
    return f"did you mean {quoted(close[0])}?" if close else f"choose from {', '.join(known)}"
