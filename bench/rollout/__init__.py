"""Replaces every engine of a fleet, one at a time, while coding agents use it."""
