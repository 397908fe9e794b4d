"""The work in flight on each rank, and how fast each rank does it."""
