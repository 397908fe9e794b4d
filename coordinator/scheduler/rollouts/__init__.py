"""Canaries and gradual drains: which instances a conversation may use."""
