"""Compares ways to size a fleet over a simulated day."""
