"""What is reported of requests: metrics, log lines, recent records, spans and recorded traces."""
