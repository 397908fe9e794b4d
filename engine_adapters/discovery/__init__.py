"""What an engine tells about itself over HTTP. Only `client` and `polling` have sockets; the rest parses."""
