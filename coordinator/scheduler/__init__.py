"""Placement decisions. Nothing here does I/O, and time is always an argument."""
