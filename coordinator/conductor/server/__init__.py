"""Serves the conductor's state to front ends and supervisors."""
