"""Sliced prefill: a long prompt is computed piece by piece, so that shorter ones can go in between."""
