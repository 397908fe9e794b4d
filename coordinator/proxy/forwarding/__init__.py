"""Sends a placed request to its engines, relays the reply, and retries after a failure."""
