"""What engines find out about a model's chat format before they convert other APIs' requests for it."""

from collections.abc import Mapping
from dataclasses import dataclass

from engine_adapters.chat.tools import Json

EFFORTS = ("none", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    """What a model's chat format allows, which decides how /v1/messages and /v1/responses are converted for it."""

    inline_system: bool = True
    """Whether a system message may come after the first turn."""
    least_effort: str = "none"
    """The `reasoning_effort` that stands for disabled thinking."""
    shows_references: bool = False
    """Whether it turns a `tool_reference` part into that tool's definition."""
    reads_reasoning: bool = False
    """Whether it reads a message's `reasoning_content`."""
    written_in_code: bool = False
    """The engine has an encoder for it, and no template."""
    think_tags: tuple[str, str] = ("<think>", "</think>")


def effort_probe(effort: str) -> Json:
    return {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort}


def least_effort(prompts: Mapping[str, object]) -> str:
    """From the prompt of each `effort_probe`, None if it was refused: "none" counts only if it makes a difference."""
    off, *others = (prompts[effort] for effort in EFFORTS)
    return "low" if off is None or off in others else "none"
