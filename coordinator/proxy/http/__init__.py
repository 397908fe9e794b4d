"""HTTP/1.1 and server-sent events on asyncio protocols, for clients and for engines."""
