"""A request as the client wrote it, reduced to hashes. It finds a conversation where token ids cannot."""

from msgspec import Struct

from coordinator.core.blocks import HASH_BYTES

SIZE_BYTES = 4
BYTES_PER_TOKEN = 4
"""For estimates, where text is not tokenized."""

TEMPLATE = "chat_template"
"""The feature that is blamed for a wrong rendering when no other can be."""
FEATURES = (
    *("namespace_tools", "deferred_tools", "custom_tools", "other_tools", "other_content", "reasoning_content"),
    *("tool_calls", "tool_results", "documents", "chat_template_kwargs", "reasoning_settings", "response_format"),
    *("continued_reply", "tool_choice", "late_system_message", "developer_message", "tools", TEMPLATE),
    *("content_parts", "assistant_message", "system_message"),
)
"""What a request can have that engines render in a way of their own, the likeliest cause of a difference first."""


class Content(Struct, frozen=True, array_like=True, gc=False):
    """A prompt cut into parts: its tools, then each text, image and tool call, in order."""

    hashes: bytes
    """Eight bytes for each part. A request extends another if its hashes start with the other's."""
    ends: bytes
    """For each part, the estimated bytes of prompt up to its end, as a little-endian u32."""
    media: tuple[int, ...] = ()
    """Which parts are images and the like."""
    features: dict[str, int] = {}
    """Those of FEATURES that the request has, each with the first part that it can affect."""
    opening: int = 0
    """A hash of the parts before the first reply, which all turns of a conversation share."""
    follow_up: bool = False
    """Whether it holds an earlier reply."""
    cache_key: int | None = None
    """A hash of the client's `prompt_cache_key`."""

    @property
    def parts(self) -> int:
        return len(self.hashes) // HASH_BYTES

    def size(self, parts: int) -> int:
        """The estimated bytes of so many leading parts."""
        return int.from_bytes(self.ends[SIZE_BYTES * (parts - 1) : SIZE_BYTES * parts], "little") if parts else 0

    def share(self, parts: int) -> float:
        return self.size(parts) / max(self.size(self.parts), 1)


class MediaText(Struct, frozen=True, array_like=True, gc=False):
    """Our ids for the text among a prompt's images, as the instances of one dialect see it."""

    dialect: str
    before: int
    """How many tokens come before the first image."""
    after: tuple[bytes, ...]
    """For each image, the packed ids from it to the next one."""


class WrongRendering(Struct, frozen=True):
    """How often an instance computed other token ids than ours, for the requests that one feature is blamed for."""

    instance: str
    feature: str
    requests: int
    age_seconds: float
    """Of the latest."""
    evidence: str
    """How the latest differed, in words."""
