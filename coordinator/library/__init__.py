"""Routing inside the caller's process, for programs that send their requests themselves."""

from coordinator.config.errors import ConfigError
from coordinator.core.errors import RoutingError
from coordinator.library.placement import OpenPlacement
from coordinator.library.router import Router

__all__ = ["ConfigError", "OpenPlacement", "Router", "RoutingError"]
