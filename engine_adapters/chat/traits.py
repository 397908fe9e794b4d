"""What engines find out by trying a model's chat format, before they convert other APIs' requests for it."""

from collections.abc import Callable
from dataclasses import dataclass

from engine_adapters.chat.tools import Json
from engine_adapters.engines.dialect import Dialect

_EFFORTS = ("low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    """What a model's chat format allows, as an engine finds by rendering small chats."""

    inline_system: bool = True
    """Whether a system message may come after the first turn."""
    least_effort: str = "none"
    """What vLLM asks for when thinking is disabled."""


def probe_traits(text_of: Callable[[Json], str | None], dialect: Dialect, has_template: bool) -> TemplateTraits:
    """`text_of` renders a chat request, and gives None for one that is refused."""
    question, reminder = {"role": "user", "content": "Hi"}, {"role": "system", "content": "<a late reminder>"}
    text = text_of({"messages": [{"role": "system", "content": "Be brief."}, question, reminder, question]})
    inline_system = (
        has_template and text is not None and (not dialect.checks_late_system or reminder["content"] in text)
    )
    off, *others = (text_of({"messages": [question], "reasoning_effort": effort}) for effort in ("none", *_EFFORTS))
    return TemplateTraits(inline_system, "low" if off is None or off in others else "none")
