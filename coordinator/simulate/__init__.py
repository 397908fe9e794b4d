"""Replays a trace through the production scheduler, tree and block manager in virtual time."""
