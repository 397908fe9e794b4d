"""Takes a request and gives a placement. It knows no HTTP server, client or status code."""
