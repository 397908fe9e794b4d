"""Continues on another rank a reply whose engine died while writing it."""
