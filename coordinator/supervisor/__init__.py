"""The `serve` process: it runs the front ends and the conductor, and tells them about the fleet."""
