"""Saves the index to a file and restores it."""
