"""The kv-conductor process: what every rank has cached, and where each request goes."""
