"""The worker's end of the dial-out link, and the parts that both ends share. docs/worker-link.md is the manual."""

from engine_adapters.npu_worker.link.dialler import Link
from engine_adapters.npu_worker.link.frames import LinkError

__all__ = ["Link", "LinkError"]
