"""Requests that wait for a rank, and the order in which they go."""
