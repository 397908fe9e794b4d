"""Tells a refusal that comes from how one engine was started from one that any engine would give."""

import re
from typing import Literal, cast

Lack = Literal["tools", "media", "adapter", "context"]

_LACKS = re.compile(
    r"""(?P<tools>"auto"\ tool\ choice\ requires | tool_choice=.{1,300}\ requires\ --tool-call-parser)
    | (?P<media>\S+\ is\ not\ a\ multimodal\ model | At\ most\ \d+\ \w+\(s\)\ may\ be\ provided)
    | (?P<adapter>The\ model\ `.{1,300}`\ does\ not\ exist | Got\ LoRA\ adapter\ that\ has\ never\ been\ loaded
        | The\ following\ requested\ LoRA\ adapters\ are\ not\ loaded | LoRA\ adapter\ .{1,300}\ is\ not\ enabled)
    | (?P<context>This\ model's\ maximum\ context\ length\ is | Requested\ token\ count\ exceeds
        | The\ (input|\w+\ prompt)\ \(.{1,40}\).{0,80}\ is\ longer\ than\ the)
    """,
    re.VERBOSE,
)
"""The words of vLLM and SGLang. They must start the message, since other errors quote the client's own text."""


def lack_in(message: str) -> Lack | None:
    """What the engine says that it lacks, if a replica that was started otherwise might have it."""
    found = _LACKS.match(message)
    return cast(Lack, found.lastgroup) if found else None
