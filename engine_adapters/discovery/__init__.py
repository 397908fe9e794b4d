"""What an engine tells about itself over HTTP. Only `client` has sockets; the rest parses."""
