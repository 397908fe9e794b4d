"""Presents each worker that dials in as an ordinary instance on loopback. docs/worker-link.md is the manual."""
