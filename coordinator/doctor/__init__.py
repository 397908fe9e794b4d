"""`kv-coordinator doctor`: tries cache-aware routing on every rank, and says why it fails where it does."""
