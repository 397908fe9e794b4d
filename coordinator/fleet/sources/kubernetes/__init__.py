"""Finds engine pods by label and keeps the fleet's membership in step with them."""
