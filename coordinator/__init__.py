"""Sends each LLM request to the data-parallel rank that holds its KV cache. docs/library.md describes `Router`."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["ConfigError", "OpenPlacement", "Router", "RoutingError"]

if TYPE_CHECKING:
    from coordinator.library import ConfigError, OpenPlacement, Router, RoutingError
else:

    def __getattr__(name: str) -> object:
        # Every process of ours imports this package, and most of them need none of the library.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("coordinator.library"), name)
