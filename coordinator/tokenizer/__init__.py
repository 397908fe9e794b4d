"""From a request body to token ids and block hashes."""
