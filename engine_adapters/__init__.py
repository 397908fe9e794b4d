"""Everything that differs between inference engines."""
