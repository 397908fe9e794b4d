"""The worker's HTTP API, as a plain ASGI application: it sends a message for every token."""
