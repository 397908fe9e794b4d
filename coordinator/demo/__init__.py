"""`kv-coordinator demo`: the whole system on one machine."""
