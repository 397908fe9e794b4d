"""Time to first token through us and through the real peers, on public traces."""
