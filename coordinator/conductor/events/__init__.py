"""Receives each rank's KV-cache events over ZMQ and applies them to the index in order."""
