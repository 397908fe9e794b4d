"""Engine releases that turn a request into the same ids share a dialect, named after the first of them."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from engine_adapters.chat.errors import RenderError
from engine_adapters.profile import Engine, Version, parse_version

Family = Literal["vllm", "sglang"]


@dataclass(frozen=True, slots=True)
class Dialect:
    family: Family
    release: Version
    tool_shape: Literal["name_first", "description_first", "bare", "as_sent"]
    folds_developer: bool = False
    """Developer messages become system ones under a template that does not know the role."""
    forgives_arguments: bool = False
    """Tool-call arguments that are not a JSON object count as an empty one, and not as an error."""
    arguments_first: bool = False
    """A tool call's arguments come before its name."""
    reads_short_reasoning: bool = True
    """Whether a message's `reasoning` counts as its `reasoning_content`."""
    keeps_reasoned_final: bool = False
    """A final assistant message with reasoning stays the assistant's."""
    drops_billing_header: bool = False
    tags_late_system: bool = False
    """A system message that the template cannot take in place joins the turn before it, and not the first one."""
    tokenizes_chat: bool = True
    """Whether /tokenize takes messages."""
    v4_thinks_by_default: bool = False
    v4_tools_on_first_system: bool = False
    v4_answers_system: bool = False
    """A system turn opens the assistant's, as a user turn does."""
    v4_part_separator: str = "\n"
    v4_native: bool = False
    """SGLang renders DeepSeek-V4 through DeepSeek's native library."""

    @property
    def name(self) -> str:
        return f"{self.family}-{'.'.join(map(str, self.release))}"


# Each dialect is the one before it with a few changes.
_V10 = Dialect("vllm", (0, 10, 0), "name_first", arguments_first=True)
_V23 = replace(_V10, release=(0, 23, 0), folds_developer=True)
_V28 = replace(_V23, release=(0, 28, 0), forgives_arguments=True, v4_thinks_by_default=True)
_V31 = replace(
    _V28,
    release=(0, 31, 0),
    drops_billing_header=True,
    v4_tools_on_first_system=True,
    v4_answers_system=True,
    v4_part_separator="\n\n",
)
_S0 = Dialect("sglang", (0, 5, 0), "bare", reads_short_reasoning=False, tokenizes_chat=False, v4_part_separator=" ")
_S12 = replace(_S0, release=(0, 5, 12), tool_shape="description_first", tokenizes_chat=True)
_S23 = replace(
    _S12,
    release=(0, 5, 23),
    tool_shape="as_sent",
    reads_short_reasoning=True,
    keeps_reasoned_final=True,
    tags_late_system=True,
    v4_part_separator="\n\n",
    v4_native=True,
)

DIALECTS = {dialect.name: dialect for dialect in (_V10, _V23, _V28, _V31, _S0, _S12, _S23)}
WORKER_DIALECT = _V31.name


@lru_cache(maxsize=256)
def dialect_name(engine: Engine, version: str | None) -> str:
    """Our own worker speaks the newest vLLM's dialect, whatever its version."""
    if engine == "npu_worker":
        return WORKER_DIALECT
    family = [dialect for dialect in DIALECTS.values() if dialect.family == engine]
    release = parse_version(version)
    return next((dialect for dialect in reversed(family) if dialect.release <= release), family[0]).name


def dialect_of(name: str) -> Dialect:
    """Whatever follows a "#" is the caller's own label."""
    dialect = DIALECTS.get(name.partition("#")[0])
    if dialect is None:
        raise RenderError(f"unknown dialect {name!r}")
    return dialect
