"""The front end: the inference port, and the relay between clients and engines."""
