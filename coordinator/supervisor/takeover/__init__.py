"""Lets a new `serve` take the listening sockets of a running one, so that its ports never close."""
